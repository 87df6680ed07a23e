"""The one stream of events in which a reply leaves the engine, for Python callers and for every API.

A reply is a list of items: thoughts, texts and tool calls. Each is opened, added to and closed before the next.
"""

import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from kvfold.chat.request import Json

# "call" starts a call, and its text is the name. "arguments" are JSON, and "called" follows once they are whole.
# "stop" comes from the engine: it is the stop string that ended the reply.
PieceKind = Literal["content", "reasoning", "call", "arguments", "called", "stop"]
ItemKind = Literal["content", "reasoning", "call"]


@dataclass(frozen=True, slots=True)
class Piece:
    """What the parser makes of a stretch of text."""

    kind: PieceKind
    text: str
    end: int = field(default=0, compare=False)  # where it ends in the text that was fed


@dataclass(frozen=True, slots=True)
class Item:
    kind: ItemKind
    index: int  # among the reply's items
    id: str
    name: str = ""  # a call's tool
    call_index: int = 0  # among the reply's calls
    text: str = ""  # once it is closed; a call's is its arguments, as JSON
    whole: bool = True  # false if it was cut short, which for a call means that its arguments may not parse

    def as_tool_call(self) -> Json:
        """A whole call, as a message holds it."""
        function = {"name": self.name, "arguments": json.loads(self.text)}
        return {"id": f"call_{self.id}", "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Opened:
    item: Item


@dataclass(frozen=True, slots=True)
class Added:
    item: Item
    text: str


@dataclass(frozen=True, slots=True)
class Closed:
    item: Item


@dataclass(frozen=True, slots=True)
class Finished:
    """A reply's last event."""

    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None = None  # the stop string that ended it


ReplyEvent = Opened | Added | Closed | Finished


class Assembler:
    """Puts one reply's pieces together."""

    def __init__(self) -> None:
        self.items: list[Item] = []  # those that are closed
        self._open: Item | None = None
        self._texts: list[str] = []
        self._calls = 0
        self._stop: str | None = None

    def add(self, pieces: Iterable[Piece]) -> Iterator[ReplyEvent]:
        for piece in pieces:
            match piece.kind:
                case "call":
                    yield from self._close()
                    yield self._start("call", piece.text)
                case "called":
                    yield from self._close(called=True)
                case "stop":
                    self._stop = piece.text
                    yield from self._close()
                case _ if piece.text:
                    kind = "call" if piece.kind == "arguments" else piece.kind
                    if self._open is None or self._open.kind != kind:
                        yield from self._close()
                        yield self._start(kind)
                    assert self._open is not None
                    self._texts.append(piece.text)
                    yield Added(self._open, piece.text)

    def finish(self, reason: Literal["stop", "length"]) -> Iterator[ReplyEvent]:
        yield from self._close(cut=reason == "length")
        called = reason == "stop" and any(item.kind == "call" and item.whole for item in self.items)
        yield Finished("tool_calls" if called else reason, self._stop)

    def _start(self, kind: ItemKind, name: str = "") -> Opened:
        self._open, self._texts = Item(kind, len(self.items), new_id(""), name, self._calls), []
        self._calls += kind == "call"
        return Opened(self._open)

    def _close(self, *, called: bool = False, cut: bool = False) -> Iterator[Closed]:
        if (item := self._open) is not None:
            self._open = None
            self.items.append(
                replace(item, text="".join(self._texts), whole=called if item.kind == "call" else not cut)
            )
            yield Closed(self.items[-1])


def added_text(events: Iterable[ReplyEvent], kind: ItemKind) -> str:
    return "".join(event.text for event in events if isinstance(event, Added) and event.item.kind == kind)


def closed_items(events: Iterable[ReplyEvent]) -> list[Item]:
    return [event.item for event in events if isinstance(event, Closed)]


def whole_text(items: Iterable[Item], kind: ItemKind) -> str:
    return "".join(item.text for item in items if item.kind == kind)


def whole_calls(items: Iterable[Item]) -> list[Item]:
    return [item for item in items if item.kind == "call" and item.whole]


def called_functions(pieces: Iterable[Piece]) -> list[Json]:
    """The name and the arguments of each whole call."""
    return [call.as_tool_call()["function"] for call in whole_calls(closed_items(Assembler().add(pieces)))]


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
