"""Tokens to text, as they come."""

import codecs
from collections import deque
from collections.abc import Collection, Sequence

from kvfold.chat.events import Piece
from kvfold.chat.parser import ReplyParser
from kvfold.models import Tokenizer


class Detokenizer:
    """Gives out text that will never have to be taken back: whole characters, and no part of a stop string.

    Special tokens have no text. With `strip_space`, the space that SentencePiece puts before a text is dropped.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], *, strip_space: bool = False) -> None:
        self.pieces: list[Piece] = []  # the reply so far, by kind
        self._bytes, self._special = tokenizer.token_bytes, tokenizer.special_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops, self._strip_space = _Stops(stops), strip_space

    @property
    def stopped(self) -> bool:
        return self._stops.found is not None

    def add(self, token: int) -> str:
        return "" if token in self._special else self._read(self._decode(self._bytes[token]))

    def finish(self) -> str:
        """What was held back. A character that was cut short becomes U+FFFD, as in the tokenizer's own decoding."""
        return "" if self.stopped else self._read(self._decode(b"", last=True), last=True)

    def _decode(self, data: bytes, *, last: bool = False) -> str:
        text = self._decoder.decode(data, final=last)
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        return text

    def _read(self, text: str, *, last: bool = False) -> str:
        return self._answer(text, last=last)

    def _answer(self, text: str, *, last: bool = False) -> str:
        """Passes text through the stop strings. `last`: nothing can follow on from it."""
        if text := self._stops.release(text, last=last):
            self.pieces.append(Piece("content", text))
        if self._stops.found is not None:
            self.pieces.append(Piece("stop", self._stops.found))
        return text


class ChatDetokenizer(Detokenizer):
    """For a reply with thoughts and calls, in which stop strings apply to the answer alone.

    `tags` are the special tokens that the parser reads. `begun` is the start of the reply, which the prompt holds.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], parser: ReplyParser, tags: Collection[int], begun: str | None
    ) -> None:
        super().__init__(tokenizer, stops, strip_space=tokenizer.adds_prefix_space and not begun)
        self._parser, self._tags, self._can_stop = parser, tags, bool(stops)
        self.pieces += (piece for piece in parser.feed(begun or "") if piece.kind not in ("content", "reasoning"))
        self._begun = self._fed = self._answered = len(begun or "")  # places in all that the parser has been fed
        self.has_answer = False  # text or a call, as opposed to thoughts
        self._unsent: deque[tuple[int, str]] = deque()  # text that a stop string may yet cut, with its place

    @property
    def thinking(self) -> bool:
        return self._parser.thinking

    @property
    def called_in_thought(self) -> bool:
        return self._parser.called_in_thought

    @property
    def inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, token: int) -> str:
        if token in self._tags:
            return self._read(self._bytes[token].decode(), shown=False)
        return super().add(token)

    def _read(self, text: str, *, last: bool = False, shown: bool = True) -> str:
        if shown:
            self._unsent.append((self._fed, text))
        self._fed += len(text)
        for piece in self._parser.feed(text, last=last):
            new = piece.text[max(0, len(piece.text) - (piece.end - self._begun)) :]
            self.has_answer |= piece.kind != "reasoning"
            if piece.kind == "content":
                self._answer(new)
                self._answered = piece.end
            else:
                self._answer("", last=True)
                self.pieces.append(Piece("reasoning", new) if piece.kind == "reasoning" else piece)
            if self.stopped:
                break
        if last and not self.stopped:
            self._answer("", last=True)
        if self._stops.held:
            return self._send(self._answered - len(self._stops.held))
        return self._send(self._parser.settled if self._can_stop and not last else self._fed)

    def _send(self, end: int) -> str:
        sent = []
        while self._unsent and self._unsent[0][0] < end:
            start, text = self._unsent.popleft()
            sent.append(text[: end - start])
            if rest := text[end - start :]:
                self._unsent.appendleft((end, rest))
        return "".join(sent)


class _Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.found: str | None = None
        self.held = ""  # the longest ending that a stop string begins with; once one is found, all from it on

    def release(self, text: str, *, last: bool) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.found = min(found)
        else:
            end = len(text) if last else min(_partial_match(text, stop) for stop in self._stops)
        self.held = text[end:]
        return text[:end]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
