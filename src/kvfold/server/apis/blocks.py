"""A response that is a list of blocks (thoughts, texts and calls), each opened, filled and closed in turn."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from kvfold.chat.parser import new_id
from kvfold.chat.request import Json
from kvfold.server.apis.base import Answer, event
from kvfold.server.json_text import mend_surrogates
from kvfold.server.service import Accepted, Delta


@dataclass
class Block:
    kind: str  # "reasoning", "content" or "call"
    index: int
    name: str = ""  # a call's tool
    parts: list[str] = field(default_factory=list)
    cut_short: bool = False
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def arguments(self, *, cut_strings: bool = False) -> Json:
        """A call's arguments, as far as they can be read. `cut_strings` keeps a string that has no end."""
        partial: Literal["trailing-strings", "on"] = "trailing-strings" if cut_strings else "on"
        try:
            read = from_json(mend_surrogates(self.text.encode()), allow_partial=partial)
        except ValueError:
            return {}
        return read if isinstance(read, dict) else {}


class BlocksAnswer(Answer):
    def __init__(self, accepted: Accepted) -> None:
        super().__init__(accepted)
        self._model = accepted.model
        self._blocks: list[Block] = []  # those that are closed
        self._open: Block | None = None
        self._finish_reason: str | None = None
        self._stop: str | None = None  # the stop string that ended the reply
        self._thinking = False
        self.reasoning_tokens = 0

    def count(self, delta: Delta) -> None:
        super().count(delta)
        if delta.pieces:  # a token that gives none, as part of a tag or a character does, goes with the one before
            self._thinking = delta.pieces[0].kind == "reasoning"
        self.reasoning_tokens += delta.new_tokens * self._thinking

    def chunks(self, delta: Delta) -> bytes:
        return self._send(self._events(delta))

    def keep(self, delta: Delta) -> None:
        deque(self._events(delta), maxlen=0)

    def whole(self) -> Json:
        return self._body()

    def _events(self, delta: Delta) -> Iterator[Json]:
        for piece in delta.pieces:
            kind = "call" if piece.kind == "arguments" else piece.kind
            if piece.kind == "call" or (self._open and self._open.kind != kind):
                yield from self._close(whole=piece.kind == "called")
            if piece.kind == "stop":
                self._stop = piece.text
            elif piece.kind != "called":
                if self._open is None:
                    self._open = Block(kind, len(self._blocks), piece.text if kind == "call" else "")
                    yield from self._opened(self._open)
                if piece.kind != "call":
                    self._open.parts.append(piece.text)
                    yield from self._added(self._open, piece.text)
        if delta.finish_reason:
            self._finish_reason = delta.finish_reason
            yield from self._close(whole=False)

    def _close(self, *, whole: bool) -> Iterator[Json]:
        """`whole`: a call's arguments are known to be complete."""
        if block := self._open:
            block.cut_short = self._finish_reason == "length" or (block.kind == "call" and not whole)
            self._open = None
            self._blocks.append(block)
            yield from self._closed(block)

    def _send(self, events: Iterable[Json]) -> bytes:
        return b"".join(event(each, named=True) for each in events)

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _added(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _body(self) -> Json:
        """The response as it stands."""
