"""Reads a call's arguments in any syntax, and gives them out as JSON while they come."""

import json
import math
from collections.abc import Callable
from functools import lru_cache

import regex

from kvfold.chat.cursor import SPACE, Cursor, Pattern, Reader, exact, loose
from kvfold.chat.expansion import arguments_of
from kvfold.chat.forms import Syntax
from kvfold.chat.request import Tool
from kvfold.chat.shapes import Shape

MAX_DEPTH = 100

_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_WORD = r"[\w.+-]{1,4096}+"
_SCALAR = regex.compile(f"{SPACE}({_WORD})")
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = regex.compile(r"\\(?:u[0-9a-fA-F]{4}|[^u])")
_STRING_STOPS = regex.compile(r"""["'\\]""")
_BARE_STOPS = regex.compile("[\n<]")
_OPENINGS = {"object": exact("{"), "array": exact("[")}


class BrokenCallError(Exception):
    """The text ended in a call, or no grammar was holding it and it left its form."""


class ValueReader:
    def __init__(self, cursor: Cursor, emit: Callable[[str], None]) -> None:
        self._cursor, self._emit = cursor, emit
        self._shapes: list[Shape] = []  # that the arguments may have, which give the types of bare values
        self._held: list[str] = []
        self._unsure: dict[int, tuple[str, str]] = {}  # by its place in `_held`, a bare word's key and text

    def arguments(self, syntax: Syntax, tool: Tool | None) -> Reader[None]:
        """With several shapes, a later argument may decide a bare word's type, so all are held until the last."""
        self._shapes = [] if syntax.quotes else arguments_of(tool).shapes
        if len(self._shapes) < 2:
            yield from self._members(syntax, 0)
            return
        emit, self._emit = self._emit, self._held.append
        yield from self._members(syntax, 0)
        for shape in self._shapes:
            for place, (key, word) in self._unsure.items():
                self._held[place] = _reading(shape, key, word)
            if not self._unsure or shape.admits(json.loads("".join(self._held))):
                break
        emit("".join(self._held))

    def _members(self, syntax: Syntax, depth: int) -> Reader[None]:
        yield from self._expect(syntax.open)
        self._emit("{")
        comma = ""
        while not (syntax.close and (yield from self._take(syntax.close))):
            if comma:
                yield from self._expect(syntax.comma)
            if syntax.key is None:
                self._emit(comma)
                if not (yield from self._string(syntax)):
                    raise BrokenCallError
                yield from self._expect(syntax.colon)
                self._emit(": ")
            elif found := (yield from self._cursor.take(loose(syntax.key + syntax.colon))):
                self._emit(f"{comma}{json.dumps(found[1], ensure_ascii=False)}: ")
            elif syntax.close or not (yield from self._cursor.more()) or self._cut_short(syntax.key + syntax.colon):
                raise BrokenCallError
            else:
                break
            if syntax.quotes:
                yield from self._value(syntax.inner or syntax, depth + 1)
            else:
                assert found is not None
                yield from self._bare(syntax, found[1])
            comma = ", "
        self._emit("}")

    def _value(self, syntax: Syntax, depth: int) -> Reader[None]:
        if depth > MAX_DEPTH:
            raise BrokenCallError
        if (yield from self._string(syntax)):
            return
        if (yield from self._cursor.peek(loose(syntax.open))):
            yield from self._members(syntax, depth)
        elif (yield from self._take("[")):
            self._emit("[")
            comma = ""
            while not (yield from self._take("]")):
                yield from self._expect(comma)
                self._emit(comma)
                yield from self._value(syntax, depth + 1)
                comma = ", "
            self._emit("]")
        elif (found := (yield from self._cursor.take(_SCALAR))) and (scalar := _scalar(found[1])):
            self._emit(scalar)
        else:
            raise BrokenCallError

    def _bare(self, syntax: Syntax, key: str) -> Reader[None]:
        """A value with no quotes is a string, unless it reads as another type that its schema allows."""
        assert syntax.inner is not None
        cursor, end = self._cursor, _bare_end(syntax)
        types = {shape.type for top in self._shapes if (value := top.member(key)) for shape in value.shapes}
        if syntax.colon.isspace():  # the one line break is markup, and any other space is the value's
            yield from cursor.take(exact(syntax.colon))
        typed = bool(types) and "string" not in types
        for name, opening in _OPENINGS.items():
            typed = typed or (name in types and bool((yield from cursor.peek(opening))))
        if typed:
            yield from self._value(syntax.inner, 1)
            if not (syntax.unclosed and (yield from cursor.peek(loose(syntax.unclosed)))):
                yield from self._expect(syntax.tag)
            return
        if types - {"string"} and (found := (yield from cursor.peek(regex.compile(f"({_WORD}){end.pattern}")))):
            self._unsure[len(self._held)] = key, found[1]
            self._emit(_reading(self._shapes[0], key, found[1]))
            yield from self._up_to(end, lambda text: None)
        else:
            self._emit('"')
            yield from self._up_to(end, self._emit_text)
            self._emit('"')

    def _up_to(self, end: Pattern, emit: Callable[[str], None]) -> Reader[None]:
        """Emits the text before `end`, and moves past the part of that which is the value's own."""
        cursor = self._cursor
        while not (found := (yield from cursor.peek(end))):
            if not (yield from cursor.more()):
                raise BrokenCallError
            emit(cursor.run(_BARE_STOPS))
        cursor.skip(found, "own")

    def _string(self, syntax: Syntax) -> Reader[bool]:
        """False if none starts here."""
        for quote in syntax.quotes:
            if (yield from self._take(quote)):
                yield from self._escaped(quote) if syntax.escapes else self._raw(quote)
                return True
        return False

    def _raw(self, end: str) -> Reader[None]:
        self._emit('"')
        if not (yield from self._cursor.until(end, self._emit_text)):
            raise BrokenCallError
        self._emit('"')

    def _escaped(self, quote: str) -> Reader[None]:
        cursor = self._cursor
        self._emit('"')
        while not (yield from cursor.take(exact(quote))):
            if found := (yield from cursor.take(_ESCAPE)):
                escape = found[0]
                self._emit(escape) if escape[1] in '"\\/bfnrtu' else self._emit_text(escape.replace("\\'", "'"))
            elif (yield from cursor.more()):
                self._emit_text(cursor.run(_STRING_STOPS))
            else:
                raise BrokenCallError
        self._emit('"')

    def _emit_text(self, text: str) -> None:
        self._emit(json.dumps(text, ensure_ascii=False)[1:-1])

    def _take(self, text: str) -> Reader[bool]:
        return bool((yield from self._cursor.take(loose(text))))

    def _expect(self, text: str) -> Reader[None]:
        if text and not (yield from self._take(text)):
            raise BrokenCallError

    def _cut_short(self, text: str) -> bool:
        return self._cursor.cut_short(loose(text))


@lru_cache
def _bare_end(syntax: Syntax) -> Pattern:
    """In the middle of a line, a tag ends a value only if another tag follows, so that a value can be XML."""
    tag, unclosed = regex.escape(syntax.tag), regex.escape(syntax.unclosed)
    if not unclosed:
        return regex.compile(f"(?P<own>{tag})")
    return regex.compile(rf"(?:(?P<own>\n{tag})|(?P<own>{tag})\n{{0,2}}<|(?P<own>\n?){unclosed})")


def _scalar(word: str) -> str | None:
    """A word or a number as JSON. A number too large for a float stays text, since JSON has no infinity."""
    if not _NUMBER.fullmatch(word):
        return _WORDS.get(word)
    return word if math.isfinite(float(word)) else json.dumps(word)


def _reading(shape: Shape, key: str, word: str) -> str:
    """A bare word as JSON, in arguments of this shape."""
    scalar, value = _scalar(word), shape.member(key)
    return scalar if scalar and value and value.admits(json.loads(scalar)) else json.dumps(word, ensure_ascii=False)
