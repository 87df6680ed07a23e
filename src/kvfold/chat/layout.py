"""Lays out the grammar of a tool's arguments in any syntax, and that of a JSON answer.

llguidance compiles JSON schemas itself, but only to JSON, and with the properties in the schema's order. A model that
wrote a later optional argument first could then never write an earlier one. So objects and lists are laid out here,
from shapes. This file reads no keyword of a schema, and so cannot overlook one.

Every valid value can be written, with the spacing of `json.dumps`, within these limits:

- A schema with `properties` and no `type` is an object. An unlisted key matches at most one of `patternProperties`, and
  outside JSON's quotes it holds only ASCII letters, digits and `_$./-`.
- Of more than 64 required arguments, the first come in order.
- Where only required properties tell two objects of a `oneOf` apart, one cannot have all that the other requires.
- Integers have no point and at most 200 digits. Other numbers have an exponent of at most 99. With `multipleOf`, or a
  bound other than `minimum: 0`, they have none, and a bound beyond 1e15 is moved in to there.
- A string without escapes cannot hold the tag that ends it, but for Qwen3.5's `</parameter>` in the middle of a line.
- In Qwen3.5's and GLM's forms, text that reads as a number, a Boolean or null is one if the schema allows that value.
  A string cannot start with `[` or `{` where the argument could be a list or an object. A union of objects has its
  arguments sent at the end of the call, since a later one can decide the type of an earlier one.
- `maxLength` and `maxItems` are at most 1,048,576, and arguments nest at most 100 levels deep.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvfold.chat import scalars, schemas
from kvfold.chat.expansion import expand
from kvfold.chat.forms import JSON, KEY, Syntax
from kvfold.chat.scalars import ANY
from kvfold.chat.schemas import literal
from kvfold.chat.shapes import Shape, Value
from kvfold.errors import SchemaError

_BITS = 64  # in a rule's parameter: one for each property that has been written
_COUNT_BITS = 16  # of those, the ones that count optional properties where their number is limited
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""
_BREAK = r'"\n"? '
_OPENINGS = {"object": "{", "array": "["}


@dataclass(frozen=True)
class Rules:
    start: str
    lines: tuple[str, ...]  # those of numbers and strings are named by their content, so that tools share them
    unclosed: str = ""  # the rule for arguments whose last value runs into the syntax's `unclosed`


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


class Layout:
    """`syntax` is that of a tool's arguments, or None for an answer."""

    def __init__(self, schema: str, syntax: Syntax | None) -> None:
        expansion = expand(schema, arguments=syntax is not None)
        self._top, self._lost, self._syntax = expansion.top, dict.fromkeys(expansion.lost), syntax
        self._prefix = "t" + _digest(repr((schema, syntax)))
        self._lines: dict[str, None] = {}
        self._names: dict[object, str] = {}
        self._pending: list[tuple[str, Value, Syntax]] = []  # a queue, since references nest deeper than Python does

    def build(self) -> tuple[Rules, list[str]]:
        syntax, shapes = self._syntax, self._top.shapes
        if syntax is None:
            start, unclosed = self._value(self._top, JSON), ""
        else:
            start = self._rule(_either([self._object(shape, syntax) for shape in shapes]))
            last = [self._unclosed(shape, syntax) for shape in shapes if syntax.unclosed]
            unclosed = self._rule(_either(last)) if any(last) else ""
        while self._pending:
            name, value, inner = self._pending.pop()
            self._lines[f"{name}: {_either([self._shape(shape, inner) for shape in value.shapes])}"] = None
        return Rules(start, tuple(self._lines), unclosed), [*self._lost]

    def _rule(self, body: str) -> str:
        name = "r" + _digest(body)
        self._lines[f"{name}: {body}"] = None
        return name

    def _terminal(self, body: str) -> str:
        name = "T" + _digest(body).upper()
        self._lines[f"{name}: {body}"] = None
        return name

    def _lexeme(self, body: str) -> str:
        """A grammar has room for 65,000 symbols. A terminal takes one wherever it is used, and a rule only one."""
        return body and self._rule(self._terminal(body))

    def _fixed(self, text: str) -> str:
        return text and self._rule(literal(text))

    def _json(self, shape: Shape) -> str:
        rule = schemas.json_rule(shape.schema())
        if error := schemas.rule_error(rule):
            raise SchemaError(error)
        return self._rule(rule)

    def _value(self, value: Value, syntax: Syntax) -> str:
        """The rule for a value and the syntax's `after`."""
        if not any(shape.type in _OPENINGS for shape in value.shapes):
            return self._rule(_either([self._shape(shape, syntax) for shape in value.shapes]))
        if (value, syntax) not in self._names:
            self._names[value, syntax] = f"{self._prefix}_{len(self._names)}"
            self._pending.append((self._names[value, syntax], value, syntax))
        return self._names[value, syntax]

    def _member(self, key: str | None, value: Value, syntax: Syntax) -> str:
        """A bare string may not start as a list or an object does, if the argument could be one in any shape."""
        if syntax.quotes:
            return self._value(value, syntax)
        tops = self._top.shapes
        places = [each for top in tops for each in (top.others.values() if key is None else [top.member(key)]) if each]
        marks = {_OPENINGS[shape.type] for place in places for shape in place.shapes if shape.type in _OPENINGS}
        options = [
            self._bare(shape, syntax, sorted(marks)) if shape.type == "string" else self._shape(shape, syntax)
            for shape in value.shapes
        ]
        return self._rule(_either(options))

    def _shape(self, shape: Shape, syntax: Syntax) -> str:
        # The lexer never goes back, so a scalar that a bare string could begin with is one lexeme with its end.
        inner, end = syntax.inner or syntax, _end(syntax)
        if shape.type in _OPENINGS:
            layout = self._object if shape.type == "object" else self._array
            return f"{layout(shape, inner)} {self._lexeme(end)}"
        if shape.type == "string":
            return self._string(shape, syntax)
        if shape.listed is not None:
            words = [json.dumps(int(each) if shape.type == "integer" else each) for each in shape.listed]
            words += [repr(each) for each in shape.listed if syntax.pythonic and shape.type in ("boolean", "null")]
            return self._lexeme(f"({_either([*map(literal, words)])}) {end}")
        if terminal := scalars.number(shape):
            return self._lexeme(f"{terminal} {end}")
        return f"{self._json(shape)} {self._lexeme(end)}"

    def _string(self, shape: Shape, syntax: Syntax) -> str:
        if not syntax.escapes:
            quote = literal(syntax.quotes[0])
            return self._lexeme(f"{quote} ({self._text(shape)} & ~({ANY} {quote} {ANY})) {quote}")
        if shape.listed is not None:
            options = [self._quoted(each, syntax) for each in shape.listed]
            return self._lexeme(_either(options))
        rule = self._json(shape)
        free = not (shape.checks or shape.least or shape.most is not None)
        return f"{rule} | {_SINGLE_QUOTED}" if "'" in syntax.quotes and free else rule

    def _bare(self, shape: Shape, syntax: Syntax, marks: Sequence[str]) -> str:
        text = " & ".join([self._text(shape), *(f"~({literal(mark)} {ANY})" for mark in marks)])
        tag = literal(syntax.tag)
        if not syntax.unclosed:
            return self._lexeme(f"({text} & ~({ANY} {tag} {ANY})) {_end(syntax)}")
        # These are the ends that `ValueReader` looks for. A line break before one is no part of the value.
        stops = rf'"\n" {tag} | {tag} /\n{{0,2}}</ | {literal(syntax.unclosed)}'
        text = self._terminal(rf"{text} & ~({ANY} ({stops}) {ANY}) & ~({ANY} {tag} /\n{{0,2}}/)")
        return self._lexeme(rf'({text} "\n" | {text} & ~({ANY} "\n")) {_end(syntax).removeprefix(_BREAK)}')

    def _text(self, shape: Shape) -> str:
        if shape.listed is None:
            return " & ".join(scalars.text(shape, self._lost))
        return "(" + _either([literal(each) or '""' for each in shape.listed]) + ")"

    def _quoted(self, text: str, syntax: Syntax) -> str:
        single = "'" in syntax.quotes and text.isprintable() and not {"'", "\\"} & {*text}
        return _either([literal(syntax.write(text)), literal(f"'{text}'") if single else ""])

    def _array(self, shape: Shape, syntax: Syntax) -> str:
        places = [*shape.prefix, shape.items]
        most = min([index for index, place in enumerate(places) if not (place and place.shapes)], default=shape.most)
        most = most if shape.most is None else min(most or 0, shape.most)
        items = [self._value(place, syntax) for place in places[:most] if place]
        comma, run = self._fixed(syntax.comma), ""
        if len(items) == len(places):
            more = "" if most is None else most - len(items)
            run = f"({comma} {items[-1]}){{{max(0, shape.least - len(items))},{more}}}" if more != 0 else ""
        for index in reversed(range(len(items))):
            run = self._rule(f"{comma if index else ''} {items[index]} {run}") + ("?" if index >= shape.least else "")
        return f"{self._fixed('[')} {run} {self._fixed(']')}"

    def _object(self, shape: Shape, syntax: Syntax) -> str:
        keys, members = self._members(shape, syntax)
        counted = shape.most is not None or shape.least > len(shape.required)
        comma = self._fixed(syntax.comma)
        if not members:
            return f"{self._fixed(syntax.open)} {self._fixed(syntax.close)}" if syntax.open else '""'
        if self._syntax is None and not counted:
            place = {key: index for index, key in enumerate(shape.members)}
            pairs = sorted(zip(keys, members, strict=False), key=lambda pair: place[pair[0]])
            items = [(member, key in shape.required) for key, member in pairs]
            if others := members[len(keys) :]:
                other = self._rule(_either(others))
                items.append((f"{other} ({comma} {other})*", False))
            run = self._in_order(items, comma)
        else:
            run = self._any_order(shape, len(keys), members, comma, counted)
        empty = "" if shape.required or shape.least else "?"
        return f"{self._fixed(syntax.open)} ({run}){empty} {self._fixed(syntax.close)}"

    def _in_order(self, items: Sequence[tuple[str, bool]], comma: str) -> str:
        """One or more of the members, each given with whether it is required. Halving keeps the rules shallow."""
        if len(items) == 1:
            return items[0][0]
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        left, right = (self._in_order(half, comma) for half in halves)
        alone = [run for run, other in ((left, halves[1]), (right, halves[0])) if not any(need for _, need in other)]
        return self._rule(_either([f"{left} {comma} {right}", *alone]))

    def _any_order(self, shape: Shape, listed: int, members: list[str], comma: str, counted: bool) -> str:
        """One or more of the members. The rules' parameter has a bit for each that has come."""
        bits = _BITS - counted * _COUNT_BITS
        fixed = max(0, len(shape.required) - bits)  # required members that there are no bits for come first, in order
        tracked, needed = members[fixed : min(listed, fixed + bits)], len(shape.required) - fixed
        untracked, name = members[fixed + len(tracked) :], self._fresh()
        enough = f"is_ones([0:{needed}])" if needed else "true"
        room = "true" if untracked else f"not(is_ones([0:{len(tracked)}]))"
        options = [f"{member} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(tracked)]
        options += [f"{member} {name}_rest::_" for member in untracked]
        if counted:
            count, limit = f"[{bits}:{_BITS}]", (1 << _COUNT_BITS) - 1
            least = shape.least - len(shape.required)
            most = limit if shape.most is None else min(shape.most - len(shape.required), limit)
            allowed = f"lt({count}, {most})"
            room, enough = f"or(not({enough}), and({room}, {allowed}))", f"and({enough}, ge({count}, {max(least, 0)}))"
            if optional := options[needed:]:
                self._lines[f"{name}_optional::_ : " + "\n  | ".join(optional)] = None
                options[needed:] = [f"{name}_optional::incr({count}) %if {allowed}"]
            if untracked and least > 1:  # nothing stops such a key from coming twice
                self._lost["minProperties"] = None
        self._lines[f"{name}::_ : " + "\n  | ".join(options)] = None
        self._lines[f'{name}_rest::_ : "" %if {enough}\n  | {comma} {name}::_ %if {room}'] = None
        return "".join(f"{member} {comma} " for member in members[:fixed]) + f"{name}::0x0"

    def _unclosed(self, shape: Shape, syntax: Syntax) -> str:
        """Members in any order, of which the last ends in `syntax.unclosed`. Nothing, where the members are counted."""
        keys, members = self._members(shape, syntax)
        needed = len(shape.required)
        if not members or shape.most is not None or shape.least > needed or len(keys) > _BITS:
            return ""
        name, options = self._fresh(), []
        lasts = self._members(shape, replace(syntax, last=True))[1]
        for bit, (member, last) in enumerate(zip(members, lasts, strict=True)):
            step, new = (f"set_bit({bit})", f"bit_clear({bit})") if bit < len(keys) else ("_", "true")
            enough = f"bit_count_eq([0:{needed}], {needed - (bit < needed)})" if needed else "true"
            options += [f"{member} {name}::{step} %if {new}", f"{last} %if and({new}, {enough})"]
        self._lines[f"{name}::_ : " + "\n  | ".join(options)] = None
        return f"{name}::0x0"

    def _fresh(self) -> str:
        return self._names.setdefault(object(), f"{self._prefix}_{len(self._names)}")

    def _members(self, shape: Shape, syntax: Syntax) -> tuple[list[str], list[str]]:
        """The listed keys, required ones first. Then a rule for each with its value, and for each kind of other key."""
        keys = [*dict.fromkeys([*shape.required, *(key for key, value in shape.members.items() if value.shapes)])]
        colon = self._fixed(syntax.colon)
        members = [f"{self._key(key, syntax)} {colon} {self._member(key, shape.members[key], syntax)}" for key in keys]
        for pattern, value in () if shape.closed else shape.others.items():
            if value.shapes:
                members.append(f"{self._other_key(shape, pattern, syntax)} {colon} {self._member(None, value, syntax)}")
        return keys, members

    def _key(self, key: str, syntax: Syntax) -> str:
        if syntax.key is None:
            return self._rule(self._quoted(key, syntax))
        end = (syntax.key + syntax.colon).partition(KEY)[2][0]
        if end in key or not key or key[0].isspace() or key[0] == syntax.close:
            raise SchemaError(f"the property {key!r:.80} cannot be written in this model's form of call")
        return self._fixed(syntax.write_key(key))

    def _other_key(self, shape: Shape, own: str | None, syntax: Syntax) -> str:
        """A key that is not listed, and matches no pattern but its own."""
        before, _, behind = (syntax.key or f'"{KEY}"').partition(KEY)
        escapes = r'|\\["\\bfnrt]' if len(shape.others) == 1 else ""
        parts = [r"/[A-Za-z0-9_$][A-Za-z0-9_$.\/-]{0,255}/" if syntax.key else rf'/([^"\\\x00-\x1f]{escapes})*/']
        for pattern in (pattern for pattern in shape.others if pattern is not None):
            if not (terminal := scalars.search(pattern)):
                raise SchemaError(f"the pattern {pattern!r:.80} of patternProperties has an anchor inside a group")
            parts.append(terminal if pattern == own else f"~{terminal}")
        taken = f" & ~({_either([literal(syntax.write_key(key)) for key in shape.members])})"
        key = f"({literal(before)} ({' & '.join(parts)}) {literal(behind)})"
        return self._lexeme(key + (taken if any(map(syntax.write_key, shape.members)) else ""))


def _end(syntax: Syntax) -> str:
    """What follows a member's value."""
    if not syntax.unclosed:
        return literal(syntax.after)
    return _BREAK + (literal(syntax.unclosed) if syntax.last else rf"{literal(syntax.tag)} /\n{{0,2}}/")


def _either(options: Sequence[str]) -> str:
    return " | ".join(dict.fromkeys(filter(None, options)))
