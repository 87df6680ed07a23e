"""Drafts from the sequence itself: what followed the last few tokens before is guessed to follow them again."""

import sys
from weakref import WeakKeyDictionary

from kvfold.engine.drafting.drafter import Drafter, Drafts
from kvfold.engine.request import Request

_MATCH_LENGTHS = (3, 5, 9, 17)


class NgramDrafter(Drafter):
    """A match of fewer than `shortest` tokens is left to the next drafter."""

    def __init__(self, shortest: int = 3) -> None:
        self._lengths = [length for length in _MATCH_LENGTHS if length >= shortest]
        # A character for each token: `str.rfind` then searches at the speed of memory, with no index to build.
        self._texts: WeakKeyDictionary[Request, str] = WeakKeyDictionary()

    def propose(self, wanted: dict[Request, int], cost: float) -> Drafts:
        return {request: self._continuation(request, count) for request, count in wanted.items()}

    def _continuation(self, request: Request, count: int) -> list[int]:
        tokens, text = request.tokens, self._texts.get(request, "")
        text = self._texts[request] = text + "".join(chr(min(token, sys.maxunicode)) for token in tokens[len(text) :])
        matched, end = 0, len(text) - 1
        for length in self._lengths:
            at = text.rfind(text[-length:], 0, end)
            if at < 0:
                break
            matched, end = length, at + length
        # A short match is weak evidence. One that lies close behind is a loop, and the guess goes round it.
        return [tokens[end + index % (len(tokens) - end)] for index in range(min(count, matched - 1))]
