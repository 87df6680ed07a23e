"""Splits a chat reply, as it is made, into reasoning, content and tool calls in the Hermes form:

    <think>reasoning</think>content<tool_call>{"name": "f", "arguments": {...}}</tool_call>

The pieces, once joined, do not depend on where the text was cut, so a streamed reply equals a plain one.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvfold.server.errors import ApiError
from kvfold.server.limits import parse_object

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
TAGS = (THINK, END_THINK, CALL, END_CALL)
CallPlaces = Literal["nowhere", "first", "anywhere"]

# A call that starts like this is streamed as it comes. Any other is held until it ends, and then parsed whole.
_CALL_HEAD = re.compile(r'\s{0,16}\{\s{0,16}"name": ?"([^"\\<]{1,128})",\s{0,16}"arguments": ?(?=\{)')


@dataclass(frozen=True, slots=True)
class Piece:
    kind: Literal["content", "reasoning", "call", "arguments"]  # "call" starts a call, and its text is the name
    text: str


class ReplyParser:
    """`thinking`: the prompt has opened a thought. `calls`: where a call may start; inside JSON, a tag is just text."""

    def __init__(self, *, thinking: bool, calls: CallPlaces) -> None:
        self._calls = calls
        self._state: Callable[[], bool] = self._reasoning if thinking else self._opening  # says whether to go on
        self._held = ""  # text whose meaning depends on what follows
        self._trim = thinking  # whitespace after a tag belongs to the tag
        self._ended = False
        self._pieces: list[Piece] = []
        self._depth, self._in_string, self._escaped = 0, False, False

    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        self._held += text
        self._ended = last
        while self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def _opening(self) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            return self._enter(self._reasoning, start.removeprefix(THINK))
        if THINK.startswith(start) and not self._ended:
            return False
        self._state = self._content
        return True

    def _reasoning(self) -> bool:
        return self._emit_until("reasoning", END_THINK) and self._enter(self._content, self._held)

    def _content(self) -> bool:
        if self._calls == "first":
            start = self._held.lstrip()
            if not start.startswith(CALL) and (self._ended or not CALL.startswith(start)):
                self._calls = "nowhere"
        if not self._emit_until("content", None if self._calls == "nowhere" else CALL):
            return False
        self._state = self._call
        return True

    def _call(self) -> bool:
        if head := _CALL_HEAD.match(self._held):
            self._pieces.append(Piece("call", head[1]))
            self._depth, self._in_string, self._escaped = 0, False, False
            return self._enter(self._arguments, self._held[head.end() :])
        body, tag, rest = self._held.partition(END_CALL)
        if not tag and not self._ended:
            return False
        if pieces := _whole_call(body):
            self._pieces += pieces
            return self._enter(self._content, rest)
        self._pieces.append(Piece("content", CALL + body + tag))  # no call after all, and nothing is lost
        self._state, self._held, self._trim = self._content, rest, False
        return True

    def _arguments(self) -> bool:
        end = self._end_of_arguments()
        if text := self._held[:end]:
            self._pieces.append(Piece("arguments", text))
        if end is None:
            self._held = ""
            return False
        return self._enter(self._closing, self._held[end:])

    def _end_of_arguments(self) -> int | None:
        for index, character in enumerate(self._held):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character == "<":  # the closing tag, after braces that don't match
                return index
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return None

    def _closing(self) -> bool:
        """Skips the call's own closing brace and tag. Models sometimes leave them out."""
        rest = self._held.lstrip("} \t\r\n")
        if rest.startswith(END_CALL):
            return self._enter(self._content, rest.removeprefix(END_CALL))
        return not END_CALL.startswith(rest) and self._enter(self._content, rest)

    def _enter(self, state: Callable[[], bool], rest: str) -> bool:
        self._state, self._held, self._trim = state, rest, True
        return True

    def _emit_until(self, kind: Literal["content", "reasoning"], tag: str | None) -> bool:
        """Emits held text up to `tag`, keeping back whatever may yet turn out to lead into it. True if it was found."""
        if self._trim:
            self._held = self._held.lstrip()
            self._trim = not self._held
        text, found, rest = self._held.partition(tag) if tag else (self._held, "", "")
        if found:
            text = text.rstrip()
        elif tag and not self._ended:
            start = text.rfind("<")
            text = (text[:start] if start >= 0 and tag.startswith(text[start:]) else text).rstrip()
            rest = self._held[len(text) :]
        if text:
            self._pieces.append(Piece(kind, text))
        self._held = rest
        return bool(found)


def _whole_call(body: str) -> list[Piece]:
    try:
        call = parse_object(body, "a tool call")
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = parse_object(arguments, "arguments")
    except ApiError:
        return []
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return []
    return [Piece("call", name), Piece("arguments", json.dumps(arguments, ensure_ascii=False))]
