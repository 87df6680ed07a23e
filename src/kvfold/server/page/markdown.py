"""A reply's Markdown as a tree of elements, which the page builds one by one. No HTML is ever written.

A node is a string, or a list: the element's tag, its attributes, and then its children.
"""

from functools import lru_cache
from itertools import groupby
from typing import Any

from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from kvfold.conversation.markup import parse

MAX_CHARACTERS = 200_000  # a longer reply stays plain text
# Some lexers take time that grows with the square of a line or of a block, so code beyond these is not coloured.
_MOST_CODE, _LONGEST_LINE = 20_000, 400
_MOST_DEPTH = 40

Node = str | list[Any]
_COLOURS = {
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.Name.Tag: "keyword",
    kinds.Generic.Deleted: "keyword",
    kinds.String: "string",
    kinds.Generic.Inserted: "string",
    kinds.Number: "number",
    kinds.Name.Builtin: "number",
    kinds.Name.Function: "name",
    kinds.Name.Class: "name",
    kinds.Name.Attribute: "name",
}


def elements(text: str) -> list[Node]:
    return _tree(parse(text))


def _tree(tokens: list[Token]) -> list[Node]:
    path: list[list[Any]] = [[]]  # the elements that are open, outermost first
    for token in tokens:
        if token.nesting > 0 and (token.hidden or len(path) > _MOST_DEPTH):
            path.append(path[-1])  # its children go to its parent
        elif token.nesting > 0:
            path[-1].append(element := [token.tag, _attributes(token)])
            path.append(element)
        elif token.nesting < 0:
            path.pop()
        else:
            path[-1] += _leaves(token)
    return path[0]


def _attributes(token: Token) -> dict[str, object]:
    """A column's alignment comes as a style, which the page's security policy would refuse."""
    attributes: dict[str, object] = dict(token.attrs)
    if style := attributes.pop("style", None):
        attributes["class"] = str(style).removeprefix("text-align:")
    return attributes


def _leaves(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _tree(token.children or [])
        case "fence" | "code_block":
            language, code = token.info.strip(), token.content.removesuffix("\n")
            is_short = len(code) <= _MOST_CODE and max(map(len, code.split("\n"))) <= _LONGEST_LINE
            return [["pre", {"lang": language}, *(_coloured(code, language) if is_short else [code])]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "softbreak" | "hardbreak":
            return [["br", {}]]
        case "hr":
            return [["hr", {}]]
    return [token.content] if token.content else []


@lru_cache(16)  # a reply is drawn many times as it grows, and only its last block changes
def _coloured(code: str, language: str) -> list[Node]:
    try:
        lexer = get_lexer_by_name(language)
    except ClassNotFound:
        return [code]
    tokens = [(kind, text) for _, kind, text in lexer.get_tokens_unprocessed(code + "\n")]
    if "".join(text for _, text in tokens) != code + "\n":  # what is copied must be what the model wrote
        return [code]
    tokens = [(kind, text) for kind, text in tokens if text]
    tokens[-1] = tokens[-1][0], tokens[-1][1][:-1]
    runs = (
        (colour, "".join(text for _, text in run)) for colour, run in groupby(tokens, lambda each: _colour(each[0]))
    )
    return [["span", {"class": colour}, text] if colour else text for colour, text in runs if text]


def _colour(kind: Any) -> str | None:
    return next((_COLOURS[each] for each in reversed(kind.split()) if each in _COLOURS), None)
