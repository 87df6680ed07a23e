"""Tokens to text, as they come."""

import codecs
from collections.abc import Collection, Sequence

from kvfold.models import Tokenizer


class Detokenizer:
    """Gives out text that will never have to be taken back: whole characters, and no part of a stop string.

    Special tokens have no text, but for those in `shown`. With `strip_space`, the space that SentencePiece puts before
    a text is dropped.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], *, strip_space: bool = False, shown: Collection[int] = ()
    ) -> None:
        self.stopped = False
        self._bytes, self._special, self._shown = tokenizer.token_bytes, tokenizer.special_ids, shown
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops, self._strip_space = stops, strip_space
        self._held = ""  # the longest ending that a stop string begins with

    def add(self, token: int) -> str:
        hidden = token in self._special and token not in self._shown
        return "" if hidden else self._release(self._decoder.decode(self._bytes[token]))

    def finish(self) -> str:
        """What was held back. A character that was cut short becomes U+FFFD, as in the tokenizer's own decoding."""
        return "" if self.stopped else self._release(self._decoder.decode(b"", final=True)) + self._held

    def _release(self, text: str) -> str:
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        end = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
