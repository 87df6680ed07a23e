"""The grammar of one tool's arguments, in any syntax.

llguidance compiles JSON schemas itself, but only to JSON, and with the properties in the schema's order. A model that
wrote a later optional argument first could then never write an earlier one. So objects and lists are laid out here,
and llguidance is given the numbers, the JSON strings, and any JSON whose keywords are beyond this file.
"""

import hashlib
import json
import warnings
from functools import lru_cache
from typing import Any

from llguidance import regex_to_lark

from kvfold.chat import schemas
from kvfold.chat.forms import JSON, KEY, Syntax
from kvfold.chat.request import Json, Tool
from kvfold.errors import SchemaError

ANY = "/(?s:.*)/"
_TRACKED = 64  # the bits in a rule's parameter, one for each property that has been written
_NUMBER = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING = ("minLength", "maxLength", "pattern", "format")
_OWN = {"type", "enum", "const", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_WORDS = {"boolean": (("true", "false"), ("True", "False")), "null": (("null",), ("None",))}
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""
_ANY_OBJECT = {"type": "object"}
_ANYTHING: Json = {}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def argument_rules(tool: Tool, syntax: Syntax) -> tuple[str, str]:
    """The name of the rule for a tool's arguments, and the rules behind it."""
    try:
        return _rules(tool.name, json.dumps(tool.parameters or {"properties": {}}), syntax, tool.strict)
    except SchemaError as error:
        raise SchemaError(f"the schema of the strict tool {tool.name!r} is refused: {error}", param="tools") from None


def allows(tool: Tool, arguments: Any) -> bool:
    """Whether the grammar would have let a model write these arguments."""
    start, rules = argument_rules(tool, JSON)
    return schemas.matches(f"start: {start}\n{rules}", JSON.write(arguments))


@lru_cache(maxsize=1024)  # an agent sends the same tools at every turn
def _rules(tool: str, parameters: str, syntax: Syntax, strict: bool) -> tuple[str, str]:
    prefix = "t" + hashlib.sha256(repr((parameters, syntax, strict)).encode()).hexdigest()[:12]
    error = None
    for delegate in (True,) if strict else (True, False):
        try:
            schema = schemas.enforceable(json.loads(parameters), strict=strict)
            return _Builder(prefix, schema, strict=strict, delegate=delegate).build(syntax)
        except SchemaError as failure:
            error = failure
    if strict and error:
        raise error
    warnings.warn(f"calls of the tool {tool!r} are not held to its schema: {error}", stacklevel=1)
    return _Builder(prefix, _ANY_OBJECT, strict=False, delegate=False).build(syntax)


class _Builder:
    """`delegate`: JSON with other keywords goes to llguidance. Otherwise they are skipped, unless `strict`."""

    def __init__(self, prefix: str, root: Json, *, strict: bool, delegate: bool) -> None:
        self._prefix, self._root, self._strict, self._delegate = prefix, root, strict, delegate
        self._lines: list[str] = []
        self._names: dict[Any, str] = {}
        self._pending: list[tuple[str, Any, Syntax]] = []  # a queue, since references nest deeper than Python does
        self._whole = False  # a part that llguidance must take refers to the rest, so it takes it all

    def build(self, syntax: Syntax) -> tuple[str, str]:
        options = [
            self._top(branch, syntax) for branch in schemas.branches(self._root, self._root, strict=self._strict)
        ]
        start = self._rule(_either(options))
        while self._pending:
            name, schema, inner = self._pending.pop()
            self._lines.append(f"{name}: {self._options(schema, inner)}")
        if self._whole:
            self._lines = [f"{start}: {self._json(self._root | _ANY_OBJECT)}"]
        rules = "\n".join(self._lines)
        if error := schemas.grammar_error(f"start: {start}\n{rules}"):
            raise SchemaError(error)
        return start, rules

    def _top(self, branch: Json, syntax: Syntax) -> str:
        return self._delegated(branch | _ANY_OBJECT, syntax) or self._object(branch, syntax, top=True)

    def _value(self, schema: Any, syntax: Syntax) -> str:
        """The rule for a member's value and what follows it, or for an item."""
        key = id(schema), syntax
        if key not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._pending.append((self._names[key], schema, syntax))
        return self._names[key]

    def _rule(self, body: str, *, terminal: bool = False) -> str:
        if body not in self._names:
            name = f"{self._prefix}_{len(self._names)}"
            self._names[body] = name.upper() if terminal else name
            self._lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _options(self, schema: Any, syntax: Syntax) -> str:
        options, inner, after = [], syntax.inner or syntax, literal(syntax.after)
        for branch in schemas.branches(schema, self._root, strict=self._strict):
            types = schemas.own_types(branch)
            if (values := schemas.listed_values(branch)) is not None:
                values = [value for value in values if any(schemas.has_type(value, name) for name in types)]
                options += [literal(syntax.write_member(value)) for value in values]
                options += [f"{word} {after}" for name in types for word in _words(name, syntax, values)]
            elif rule := self._delegated(branch, inner if syntax.quotes or "string" not in types else syntax):
                options.append(f"{rule} {after}")
            else:
                options += [self._string(branch, syntax, schemas.types_of(schema, self._root))] * ("string" in types)
                options += [f"{self._typed(name, branch, syntax)} {after}" for name in types if name != "string"]
        return _either(options)

    def _delegated(self, branch: Json, syntax: Syntax) -> str | None:
        others = (branch.keys() & schemas.SHAPING) - _OWN - {*_NUMBER, *_STRING}
        others |= {"items"} if isinstance(branch.get("items"), list) else set()
        if others and self._delegate and syntax == JSON:
            self._whole |= '"$ref"' in json.dumps(branch)
            return self._json(_ANYTHING if self._whole else branch)
        if others:
            self._skip(min(others))
        return None

    def _skip(self, keyword: str) -> None:
        if self._strict:
            raise SchemaError(f"the keyword {keyword!r} cannot be enforced in this model's form of call")

    def _json(self, schema: Json) -> str:
        return self._rule(schemas.json_rule(schema, strict=self._strict))

    def _typed(self, name: str, branch: Json, syntax: Syntax) -> str:
        inner = syntax.inner or syntax
        if name == "object":
            return self._object(branch, inner)
        if name in _WORDS:
            return f"({_either(_words(name, syntax, [True, False, None]))})"
        if name != "array":
            return self._json({"type": name} | {key: branch[key] for key in _NUMBER if key in branch})
        least, most, items = _count(branch, "minItems", 0), _count(branch, "maxItems", None), branch.get("items")
        if most == 0 or items is False:
            return '"[" "]"'
        item = self._value(items if isinstance(items, dict) else _ANYTHING, inner)
        repeat = f"{{{max(0, (least or 0) - 1)},{'' if most is None else most - 1}}}"
        run = item if most == 1 else f"{item} ({literal(inner.comma)} {item}){repeat}"
        return f'"[" ({run}){"" if least else "?"} "]"'

    def _string(self, branch: Json, syntax: Syntax, types: set[str]) -> str:
        limits = {key: branch[key] for key in _STRING if key in branch}
        if syntax.escapes:
            rule = self._json({"type": "string"} | limits)
            return f"({rule} | {_SINGLE_QUOTED})" if "'" in syntax.quotes and not limits else rule
        if "format" in limits:
            self._skip("format")
        quote = syntax.quotes[0] if syntax.quotes else ""
        least, most = _count(branch, "minLength", 0), _count(branch, "maxLength", "")
        parts = [f"/(?s:.{{{least},{most}}})/", f"~({ANY} {literal(quote or syntax.after.rstrip())} {ANY})"]
        if isinstance(pattern := limits.get("pattern"), str):
            before, behind = ("" if pattern.startswith("^") else ANY), ("" if pattern.endswith("$") else ANY)
            bare = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            parts.append(f"({before} /(?:{bare})/ {behind})")
        if not quote:  # such a value would be read as that type
            parts += [f'~("{mark}" {ANY})' for name, mark in (("object", "{"), ("array", "[")) if name in types]
        return self._rule(f"{literal(quote)} ({' & '.join(parts)}) {literal(quote or syntax.after)}", terminal=True)

    def _object(self, branch: Json, syntax: Syntax, *, top: bool = False) -> str:
        """Members in any order, with each required one there. The rules' parameter has a bit for each that has come."""
        listed, required = branch.get("properties"), branch.get("required")
        # A function takes only the arguments that it lists, though JSON Schema would let the model make up others.
        others = branch.get("additionalProperties", not (isinstance(listed, dict) and (listed or top)))
        listed = listed if isinstance(listed, dict) else {}
        needed = list(dict.fromkeys(map(str, required if isinstance(required, list) else ())))
        keys = [*needed, *(key for key, schema in listed.items() if key not in needed and schema is not False)]
        colon, comma = literal(syntax.colon), literal(syntax.comma)
        members = [
            f"{self._key(key, syntax)} {colon} {self._value(listed.get(key, others or _ANYTHING), syntax)}"
            for key in keys
        ]
        if others is not False:
            members.append(f"{self._other_key([*keys, *listed], syntax)} {colon} {self._value(others, syntax)}")
        if not members:
            return f"({literal(syntax.open)} {literal(syntax.close)})" if syntax.open else '""'
        fixed = max(0, len(needed) - _TRACKED)  # required members that there are no bits for come first, in order
        tracked, count = members[fixed : min(len(keys), fixed + _TRACKED)], len(needed) - fixed
        name = self._rule(f'"" // {len(self._names)}')
        options = [f"{member} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(tracked)]
        if untracked := members[fixed + len(tracked) :]:
            options.append(f"{self._rule(_either(untracked))} {name}_rest::_")
        enough = f"is_ones([0:{count}])" if count else "true"
        room = "true" if untracked else f"not(is_ones([0:{len(tracked)}]))"
        self._lines.append(f"{name}_next::_ : " + "\n  | ".join(options))
        self._lines.append(f'{name}_rest::_ : "" %if {enough}\n  | {comma} {name}_next::_ %if {room}')
        run = "".join(f"{member} {comma} " for member in members[:fixed]) + f"{name}_next::0x0"
        return self._rule(f"{literal(syntax.open)} ({run}){'' if needed else '?'} {literal(syntax.close)}")

    def _key(self, key: str, syntax: Syntax) -> str:
        if syntax.key is not None:
            end = (syntax.key + syntax.colon).partition(KEY)[2][0]
            if end in key or not key or key[0].isspace() or key[0] == syntax.close:
                raise SchemaError(f"the property {key!r:.80} cannot be written in this model's form of call")
        return _either([literal(syntax.write_key(key)), *_single_quoted(key, syntax)], "({})")

    def _other_key(self, listed: list[str], syntax: Syntax) -> str:
        before, _, behind = (syntax.key or f'"{KEY}"').partition(KEY)
        name = r'/[^"\\\x00-\x1f]{1,256}/' if syntax.key is None else r"/[A-Za-z0-9_$][A-Za-z0-9_$.\/-]{0,255}/"
        taken = f" & ~({_either([literal(key) for key in listed if key])})" if any(listed) else ""
        return self._rule(f"{literal(before)} ({name}{taken}) {literal(behind)}", terminal=True)


def _either(options: list[str], shape: str = "{}") -> str:
    if not options:
        raise SchemaError("a part of the schema allows no value")
    return shape.format(" | ".join(dict.fromkeys(options)))


def _words(name: str, syntax: Syntax, values: list[Any]) -> list[str]:
    """The spellings of those of `values` that are of a type whose values are words."""
    spellings = _WORDS.get(name, ((), ()))
    wanted = {json.dumps(value) for value in values}
    pairs = [pair for pair in zip(*spellings, strict=True) if pair[0] in wanted]
    return [literal(word) for pair in pairs for word in pair[: 1 + syntax.pythonic]]


def _single_quoted(key: str, syntax: Syntax) -> list[str]:
    return [literal(f"'{key}'")] if syntax.key is None and "'" in syntax.quotes and key.isidentifier() else []


def _count(branch: Json, keyword: str, default: Any) -> Any:
    value = branch.get(keyword, default)
    if keyword in branch and (type(value) is not int or value < 0):
        raise SchemaError(f"{keyword} must be a whole number, not {value!r:.40}")
    return value
