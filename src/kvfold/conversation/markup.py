"""Which characters of a reply are Markdown.

CommonMark is made for writers who escape what they do not mean as markup. A model does not, so here a character is
markup only where it can hardly be anything else. What is in doubt is shown as it was written.
"""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

# The two characters before and the two after a run of stars that opens emphasis, and one that closes it. The stars of
# `2*3*4`, `f(*args)`, `COUNT(*)`, `"*"` and `src/**/*.py` do neither.
_OPENS = re.compile(r""".\s[^\s.,/)\]]|(\W[(\["'“‘«]|.[—–/-])[\w`\[]""", re.DOTALL)  # noqa: RUF001
_CLOSES = re.compile(r"""(?![\s(\[]["']).[^\s(\[{/\\](?!\.\w)[\s.,;:!?)\]"'”’»—–/-]""", re.DOTALL)  # noqa: RUF001
_UNSPACED = re.compile("[\u3000-\u9fff\uac00-\ud7af\uff00-\uffef]")  # Chinese, Japanese and Korean
_CELL = re.compile(r"((?:\\\||(`{1,4})[^`]{1,400}\2|[^|])*)\|")  # a bar that is escaped or in code does not end a cell
_LANGUAGE = re.compile(r"[A-Za-z][\w+#.-]*")
_MARKUP = set("*`#>|-:_~[]\\")


def parse(source: str) -> list[Token]:
    return _PARSER.parse(source)


def content(source: str, tokens: list[Token]) -> Iterator[str]:
    """The characters of a text that cannot be markup, so that every drawing of it must have them."""
    lines = source.split("\n")
    for token in tokens:
        if token.type == "fence" and token.map and _LANGUAGE.fullmatch(token.info.strip()):
            lines[token.map[0]] = lines[token.map[0]].removesuffix(token.info)
    return (each for line in lines for each in line if not each.isspace() and each not in _MARKUP)


def _stars(state: StateInline, silent: bool) -> bool:
    """Emphasis, by stars around whole words. Underscores are left to names such as `__init__`."""
    start, first = state.pos, len(state.delimiters)
    if state.src[start] != "*" or not emphasis.tokenize(state, silent):
        return False
    around = state.src[max(0, start - 2) : start].rjust(2) + state.src[state.pos : state.pos + 2].ljust(2)
    if state.pos - start == 1 or not _UNSPACED.search(around, 1, 3):  # those scripts put no space around a bold word
        for star in state.delimiters[first:]:
            star.open, star.close = star.open and bool(_OPENS.match(around)), star.close and bool(_CLOSES.match(around))
    return True


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A quotation needs a space after its mark, which `>= 3` and Python's `>>>` do not have."""
    return _line(state, start)[:2] in (">", "> ") and rules_block.blockquote(state, start, end, silent)


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A table whose last column takes the cells that a row has too many of, which would otherwise be dropped."""
    first = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    rows: dict[int, list[Token]] = {}
    for token in state.tokens[first:]:
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(token)
    for number, cells in rows.items():
        line = _line(state, number).strip().removeprefix("|")
        texts = [cell[1].replace("\\|", "|") for cell in _CELL.finditer(line + " |")]
        if not texts[-1].strip():
            texts.pop()
        for index, cell in enumerate(cells):
            cell.content = "|".join(texts[index : None if cell is cells[-1] else index + 1]).strip()
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """`handlers[0](event)` is no link."""
        return url.startswith(("http://", "https://", "mailto:"))

    def normalizeLink(self, url: str) -> str:
        return url


# With HTML or references on, `List<String>` and "[1]: a source" would vanish, and with escapes and entities so would
# parts of `C:\*.txt` and `&amp;`. Images and autolinks hide or repeat an address. An underlined heading takes an `=`.
_PARSER = _Parser("commonmark", {"html": False}).enable("table")
_PARSER.disable(["reference", "escape", "entity", "image", "autolink", "lheading"])
_PARSER.inline.ruler.at("emphasis", _stars)
_PARSER.block.ruler.at("blockquote", _quote, {"alt": ["paragraph", "blockquote", "list"]})
_PARSER.block.ruler.at("table", _table, {"alt": ["paragraph"]})
