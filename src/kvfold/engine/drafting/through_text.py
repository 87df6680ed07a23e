"""Lets a small model draft for one with another tokenizer. The two meet in the reply's text.

Three things keep the guesses good:

- The small model is shown the chat in its own template.
- The real model's last token may end inside one of the small model's, as a line break does before an indent. So the
  first guess may also lengthen the small model's last token, which is known as token healing.
- The real model's draw is a race whose random numbers are known beforehand (`engine/sampling.py`). The small model's
  likeliest tokens run the same race, which picks the real winner more often, and shows how close the race will be.
"""

import codecs
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from kvfold.engine.drafting.transcript import START_TOKENS, Transcript
from kvfold.engine.request import Request
from kvfold.engine.sampling import COLUMNS, Floats, Sampler, largest
from kvfold.errors import KvfoldError
from kvfold.models import Tokenizer

_UNSETTLED = 2  # how many of a text's last tokens more text is taken to be able to change
_CANDIDATES = 12
_MOST_TOKENS = 2  # for each of the real model's. With more, the text is in a script that the small model hardly knows.


class ThroughText:
    def __init__(self, real: Tokenizer, small: Tokenizer) -> None:
        self.real, self.small = real, small
        self.first_real = lru_cache(maxsize=None)(self._first_real)

    def transcript(self, request: Request, context: int, sampler: Sampler) -> Transcript:
        return _TextTranscript(request, context, self)

    def opening(self, request: Request) -> tuple[list[int], str]:
        """The end of a prompt: as the tokens of a chat, or else as text."""
        with suppress(KvfoldError):
            if messages := _last_messages(request.messages, 4 * START_TOKENS):
                return self.small.encode_chat(messages), ""
        return self.small.encode(""), self.real.decode(request.tokens[: request.prompt_tokens][-START_TOKENS:])

    def longer_tokens(self, token: int) -> list[int]:
        """The small model's tokens that start as this one does."""
        ids, texts = self._sorted
        start = self.small.token_bytes[token]
        return ids[bisect_left(texts, start + b"\0") : bisect_left(texts, start + b"\xff")]

    def _first_real(self, data: bytes) -> int:
        return next(iter(self.real.encode_piece(data.decode(errors="ignore"))), 0)

    @cached_property
    def _sorted(self) -> tuple[list[int], list[bytes]]:
        texts = self.small.token_bytes
        ids = sorted(set(range(len(texts))) - self.small.special_ids, key=texts.__getitem__)
        return ids, [texts[id] for id in ids]


class _TextTranscript(Transcript):
    def __init__(self, request: Request, context: int, translator: ThroughText) -> None:
        super().__init__(request, context)
        self._translator, self._real, self._small = translator, translator.real, translator.small
        self.settled, self._text = translator.opening(request)  # the text is what follows the settled tokens
        self._done = request.prompt_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._guessed = b""
        self._tokens_each = 1.0  # of the small model's, for each recent one of the real model's

    def guess(self, logits: Tensor, row: int) -> bool:
        rows = (logits if logits.is_cpu else logits.cpu()).numpy()[:, : self._small.vocab_size]
        first, self.rows = self.rows == 2, 1
        options = [(token, self._small.token_bytes[token], p, False) for token, p in _likeliest(rows[row])]
        total = 1.0
        if first:
            healed = [*self._healings(rows[row - 1])]
            options += [(token, data, p, True) for token, data, p in healed]
            total += sum(p for *_, p in healed)
        options.sort(key=lambda option: -option[2])
        scores = self._race([(data, p) for _, data, p, _ in options])
        for index in sorted(range(len(options)), key=lambda index: -scores[index]):
            token, data, p, heals = options[index]
            if not self._guessed and not self._can_follow(data):
                scores[index], total = 0, total - p
                continue
            known = sum(option[2] for option, score in zip(options, scores, strict=True) if score) / max(total, 1e-9)
            self.tail[len(self.tail) - heals :] = [token]
            return self._add(token, data, min(1, known) * scores[index] / sum(scores))
        return False

    def _read(self) -> bool:
        new, self._done = self._tokens[self._done :], len(self._tokens)
        self._text += self._decoder.decode(b"".join(self._real.token_bytes[token] for token in new))
        ids, texts = self._small.encode_piece(self._text), self._small.token_bytes
        cut = max(0, len(ids) - _UNSETTLED)
        while cut and texts[ids[cut]][:1] >= b"\x80" and texts[ids[cut]][:1] < b"\xc0":  # inside a character
            cut -= 1
        if self.tail and new:
            kept = 0.9 ** len(new)
            self._tokens_each = kept * self._tokens_each + (1 - kept) * cut / len(new)
        self.settled += ids[:cut]
        self.tail, self._guessed, self.rows = ids[cut:], b"", min(2, len(ids) - cut)
        self._text = b"".join(texts[token] for token in self.tail).decode(errors="ignore")
        return bool(self.tail) and not self._decoder.getstate()[0] and self._tokens_each <= _MOST_TOKENS

    def _healings(self, logits: Floats) -> Iterator[tuple[int, bytes, float]]:
        """Longer forms of the last token: each with the text that it adds, and its odds against the last token."""
        last, texts = self.tail[-1], self._small.token_bytes
        if longer := self._translator.longer_tokens(last):
            values = logits[longer]
            for index in np.argsort(-values)[:4].tolist():
                odds = math.exp(min(values.item(index) - logits.item(last), 30))
                if odds > 0.02:
                    yield longer[index], texts[longer[index]][len(texts[last]) :], odds

    def _can_follow(self, data: bytes) -> bool:
        """Had the real model meant this text, would it have ended its last token where it did?"""
        last = self._real.token_bytes[self._tokens[-1]]
        return (
            self._real.encode_piece((last + data).decode(errors="ignore"))[:1]
            == self._real.encode_piece(last.decode(errors="ignore"))[:1]
        )

    def _race(self, options: Sequence[tuple[bytes, float]]) -> list[float]:
        sampling, best = self._sampling, options[0][1]
        if sampling.greedy:
            return [p / best + 1e-30 for _, p in options]
        noise = sampling.noise(len(self._tokens) + len(self.guesses), 0, COLUMNS)
        columns = (self._translator.first_real(data) % COLUMNS for data, _ in options)
        weights = ((p / best) ** sampling.coldness for _, p in options)
        return [weight / noise.item(column) + 1e-30 for weight, column in zip(weights, columns, strict=True)]

    def _add(self, token: int, data: bytes, confidence: float) -> bool:
        if token in self._small.special_ids:
            return False
        self._guessed += data
        old, self.guesses = self.guesses, self._real.encode_piece(self._guessed.decode(errors="ignore"))
        same = next(
            (index for index, pair in enumerate(zip(old, self.guesses, strict=False)) if pair[0] != pair[1]), len(old)
        )
        changed = [confidence * math.prod(self.confidences[same:])]
        self.confidences = (self.confidences[:same] + changed + [1.0] * len(self.guesses))[: len(self.guesses)]
        return True


def _likeliest(logits: Floats) -> list[tuple[int, float]]:
    if not math.isfinite(peak := float(logits.max())):
        return [(0, 1.0)]
    total = float(np.exp(logits - peak).sum())
    return [(token, math.exp(logits.item(token) - peak) / total) for token in largest(logits, _CANDIDATES)]


def _last_messages(messages: Sequence[Mapping[str, Any]], characters: int) -> list[dict[str, str]]:
    """The end of a chat, as turns of plain text."""
    kept: list[dict[str, str]] = []
    for message in reversed(messages):
        if characters > 0 and isinstance(content := message.get("content"), str) and content:
            role = message["role"] if message["role"] in ("system", "assistant") else "user"
            kept.insert(0, {"role": role, "content": content[-characters:]})
            characters -= len(content) + 20
    return kept
