"""Choosing tokens from logits on the host, with no sort of the vocabulary.

A draw is a race: each candidate gets an exponential random number, and the largest weight / number wins, which picks
in proportion to weight. It is run in two rounds, among 256 columns of the vocabulary and then inside the winning
column, so a draw needs only a few hundred numbers. They are a hash of the seed, the sample's index and the position.

Under the same numbers, similar distributions nearly always have the same winner, where inverting the cumulative
distribution would often land on a neighbour. That is why a draft model's samples get accepted.
"""

import hashlib
import math
import secrets
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvfold.engine.options import Options
from kvfold.engine.results import TokenLogprob
from kvfold.models import Model, Tokenizer

COLUMNS = 256
NO_TOKEN = -1  # drawn when every token is ruled out, or the logits are not numbers
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]


def sampled_vocab(model: Model, tokenizer: Tokenizer | None) -> int:
    """How many ids can be sampled. A head is often padded beyond the tokenizer, with rows that were never trained."""
    return model.spec.vocab if tokenizer is None else min(model.spec.vocab, tokenizer.vocab_size)


class Sampling:
    """One sequence's sampling: its options, its random numbers, and the tokens that it is penalized for."""

    def __init__(self, options: Options, sample: int, prompt: Sequence[int], vocab: int) -> None:
        self.options = options
        self.greedy = options.temperature == 0 or options.top_k == 1
        self.coldness = 1 / max(options.temperature, 1e-6)
        self.top_k = options.top_k if 0 < options.top_k < vocab else vocab
        self.bias_ids = np.array(list(options.logit_bias), np.int64)
        self.bias = np.array(list(options.logit_bias.values()), np.float32)
        self.penalized = bool(options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty)
        self._key = f"{secrets.randbits(128) if options.seed is None else options.seed:x} {sample}"
        self._window: deque[int] | None = None
        if self.penalized and options.penalty_window is not None:
            self._window = deque((token for token in prompt if token < vocab), min(options.penalty_window, 2**31))
            prompt = ()
        seen = [token for token in dict.fromkeys(prompt if options.repetition_penalty != 1 else ()) if token < vocab]
        self._place = {token: place for place, token in enumerate(seen)}  # in the next two arrays
        self._seen = np.array(seen, np.int64)
        self._costs = np.zeros(len(seen), np.float32)
        self._replied: set[int] = set()

    def record(self, token: int) -> None:
        """Count a token of the reply."""
        if self._window is not None:
            self._window.append(token)
        if not self.penalized or self._window is not None:
            return
        place = self._place.setdefault(token, len(self._place))
        if place == len(self._seen):
            self._seen, self._costs = np.pad(self._seen, (0, place + 64)), np.pad(self._costs, (0, place + 64))
        self._seen[place] = token
        self._costs[place] += self.options.frequency_penalty
        if token not in self._replied:
            self._replied.add(token)
            self._costs[place] += self.options.presence_penalty

    def penalties(self) -> tuple[NDArray[np.int64], Floats]:
        """The tokens under the repetition penalty, and what the other two penalties take from each."""
        if self._window is not None:
            ids, counts = np.unique(np.array(self._window, np.int64), return_counts=True)
            return ids, (self.options.presence_penalty + counts * self.options.frequency_penalty).astype(np.float32)
        return self._seen[: len(self._place)], self._costs[: len(self._place)]

    def noise(self, position: int, attempt: int, size: int) -> NDArray[np.float64]:
        """`size` exponential random numbers, none of them zero."""
        words = hashlib.shake_128(f"{self._key} {position} {attempt}".encode()).digest(4 * size)
        noise: NDArray[np.float64] = -np.log((np.frombuffer(words, "<u4") + 0.5) * 2.0**-32)
        return noise


@dataclass(slots=True)
class Draw:
    """One token to choose."""

    row: int  # of the logits
    sampling: Sampling
    position: int  # that the token will have
    allowed: Mask | None = None  # [at least the sampler's vocab]


class Sampler(Protocol):
    """Reads float32 logits [rows, at least vocab], and leaves them unchanged. Ids from `vocab` on are never chosen."""

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]: ...

    def score(self, logits: Tensor, first_row: int, tokens: Sequence[int], top: int) -> list[TokenLogprob]:
        """The log-probability of each token in consecutive rows, with the `top` likeliest."""


class HostSampler:
    """A row at a time in NumPy, so that no result depends on the rest of the batch or on the number of threads."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab
        self._grid = np.zeros((-(-vocab // COLUMNS), COLUMNS), np.float32)
        self._scratch = self._grid.reshape(-1)[:vocab]
        self._latest: tuple[Tensor, Floats] | None = None

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        rows = self._array(logits)
        return [self._draw(rows[draw.row, : self._vocab], draw) for draw in draws]

    def score(self, logits: Tensor, first_row: int, tokens: Sequence[int], top: int) -> list[TokenLogprob]:
        scores = []
        for row, token in zip(self._array(logits)[first_row:], tokens, strict=False):
            shifted = row - row.max()
            total = math.log(np.exp(shifted).sum())
            ids = largest(shifted[: self._vocab], top) if top else ()
            likeliest = {other: shifted.item(other) - total for other in ids}
            scores.append(TokenLogprob(token, shifted.item(token) - total, likeliest))
        return scores

    def _array(self, logits: Tensor) -> Floats:
        """The same buffer comes step after step, and with cold CPU caches any call to PyTorch takes 50 us."""
        if self._latest is None or self._latest[0] is not logits:
            self._latest = logits, logits.numpy()
        return self._latest[1]

    def _draw(self, logits: Floats, draw: Draw) -> int:
        sampling = draw.sampling
        if sampling.penalized or sampling.options.logit_bias or draw.allowed is not None:
            logits = self._adjust(logits, draw)
        best = int(logits.argmax())
        peak = logits.item(best)
        if not math.isfinite(peak):
            return NO_TOKEN
        if sampling.greedy:
            return best
        weights = self._scratch
        if sampling.top_k < self._vocab:
            ids = _at_least_kth(logits, sampling.top_k)
            kept = np.exp((logits[ids] - peak) * sampling.coldness)
            weights.fill(0)
            weights[ids] = kept
        else:
            np.subtract(logits, peak, out=weights)
            weights *= sampling.coldness
            np.exp(weights, out=weights)
        return self._race(draw)

    def _adjust(self, logits: Floats, draw: Draw) -> Floats:
        adjusted, sampling = self._scratch, draw.sampling
        adjusted[:] = logits
        if sampling.penalized:
            ids, costs = sampling.penalties()
            seen, penalty = logits[ids], sampling.options.repetition_penalty
            adjusted[ids] = np.where(seen < 0, seen * penalty, seen / penalty) - costs
        if sampling.options.logit_bias:
            adjusted[sampling.bias_ids] += sampling.bias
        if draw.allowed is not None:
            np.putmask(adjusted, ~draw.allowed[: self._vocab], -np.inf)
        return adjusted

    def _race(self, draw: Draw) -> int:
        """Draw from the weights in the scratch area, whose largest is 1.

        Top-p and min-p work by rejection. A winner that fails them rules out every token no likelier than itself, so
        each new attempt has about half the weight left, and the accepted token has exactly the filtered distribution.
        """
        grid, weights, options = self._grid, self._scratch, draw.sampling.options
        columns = grid.sum(axis=0)
        nucleus = options.top_p * float(columns.sum())
        for attempt in count():
            noise = draw.sampling.noise(draw.position, attempt, COLUMNS + len(grid))
            column = int((columns / noise[:COLUMNS]).argmax())
            token = int((grid[:, column] / noise[COLUMNS:]).argmax()) * COLUMNS + column
            weight = weights.item(token)
            if weight == 1 or (weight >= options.min_p and options.top_p == 1):
                break
            likelier = (weights > weight).nonzero()[0]
            kept = weights[likelier]
            if weight >= options.min_p and kept.sum() < nucleus:
                break
            weights.fill(0)
            weights[likelier] = kept
            columns = grid.sum(axis=0)
        return token


def _at_least_kth(values: Floats, k: int) -> NDArray[np.intp]:
    """The ascending indices of the k largest values, and of any that tie with the last."""
    if k <= COLUMNS <= len(values):
        # k columns reach the k-th largest of the columns' maxima, so the k-th largest value is no less than that.
        maxima = values[: len(values) // COLUMNS * COLUMNS].reshape(-1, COLUMNS).max(axis=0)
        ids = (values >= _kth(maxima, k)).nonzero()[0]
        return ids[values[ids] >= _kth(values[ids], k)] if len(ids) > k else ids
    return (values >= _kth(values.copy(), k)).nonzero()[0]


def _kth(values: Floats, k: int) -> float:
    """The k-th largest value. It reorders `values`."""
    values.partition(-k)
    return float(values[-k])


def largest(values: Floats, k: int) -> list[int]:
    """The indices of the k largest values, largest first. Ties go to the lowest index."""
    ids = _at_least_kth(values, k)
    order: list[int] = ids[np.argsort(-values[ids], kind="stable")[:k]].tolist()
    return order
