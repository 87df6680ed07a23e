"""A request as a small model reads it, and that model's guesses as the real one would write them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvfold.engine.request import Request
from kvfold.engine.sampling import NO_TOKEN, Draw, Sampler

START_TOKENS = 640  # about how much of a long sequence the small model starts from
_SINK_TOKENS = 4  # a sequence's first tokens draw attention whatever they say, so they stay when its middle goes


class Transcript(ABC):
    """It holds no reference to its request, which may then be freed."""

    rows = 1  # how many of the last tokens' logits `guess` needs

    def __init__(self, request: Request, context: int) -> None:
        self._tokens, self._sampling, self._eos_ids = request.tokens, request.sampling, request.rules.eos_ids
        self._context = context
        # In the small model's tokens. The first list only grows, or is replaced by another.
        self.settled: list[int] = []
        self.tail: list[int] = []  # what more text could still change, and then what has been guessed
        # In the real model's.
        self.guesses: list[int] = []
        self.confidences: list[float] = []

    def update(self) -> bool:
        """Forget the guesses, and take in the reply's new tokens. Says whether a guess can follow."""
        self.guesses, self.confidences = [], []
        ready = self._read()
        if len(self.settled) + len(self.tail) > self._context:
            kept = max(1, min(START_TOKENS, self._context // 2))
            self.settled = self.settled[:_SINK_TOKENS] + self.settled[_SINK_TOKENS:][-kept:]
        return ready and len(self.settled) + len(self.tail) <= self._context

    @abstractmethod
    def guess(self, logits: Tensor, row: int) -> bool:
        """Add a token to the tail, or replace its last, from the logits at its end. Says whether another can follow."""

    @abstractmethod
    def _read(self) -> bool: ...


class Translator(Protocol):
    def transcript(self, request: Request, context: int, sampler: Sampler) -> Transcript: ...


@dataclass(frozen=True)
class SameTokens:
    """For a small model with the real one's tokenizer. It draws with the same random numbers as the real one will."""

    def transcript(self, request: Request, context: int, sampler: Sampler) -> Transcript:
        return _SameTranscript(request, context, sampler)


class _SameTranscript(Transcript):
    def __init__(self, request: Request, context: int, sampler: Sampler) -> None:
        super().__init__(request, context)
        self._sampler, self._done = sampler, 0

    def guess(self, logits: Tensor, row: int) -> bool:
        (token,) = self._sampler.draw(logits, [Draw(row, self._sampling, len(self._tokens) + len(self.guesses))])
        if token == NO_TOKEN:
            return False
        self.tail.append(token)
        self.guesses.append(token)
        self.confidences.append(math.exp(self._sampler.score(logits, row, [token], 0)[0].logprob))
        return token not in self._eos_ids

    def _read(self) -> bool:
        self.settled += self._tokens[self._done : -1]
        self.tail, self._done = self._tokens[-1:], len(self._tokens) - 1
        return True
