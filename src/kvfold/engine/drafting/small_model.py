"""Drafts from another, smaller model. It sees only the end of a sequence, so it costs as little at any depth."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod
from weakref import WeakKeyDictionary

from torch import Tensor

from kvfold.cache.prefix import CachedSequence
from kvfold.cache.table import PageTable
from kvfold.engine.drafting.drafter import MAX_DRAFT, Drafter, Drafts, forward
from kvfold.engine.drafting.transcript import Transcript, Translator
from kvfold.engine.request import Request, Work
from kvfold.formats.catalog import PAGE
from kvfold.models import Decoder, Model, ModelSpec

_MAX_CONTEXT = 2048


class Odds:
    """How often a guess has been right, by how sure the small model was of it. It starts by taking the model's word."""

    _LEVELS, _MEMORY = 8, 0.99

    def __init__(self) -> None:
        self._tries = [4.0] * self._LEVELS
        self._hits = [4 * (0.2 + 0.8 * (level + 0.5) / self._LEVELS) for level in range(self._LEVELS)]

    def chance(self, confidence: float) -> float:
        level = self._level(confidence)
        return self._hits[level] / self._tries[level]

    def learn(self, confidence: float, right: bool) -> None:
        level = self._level(confidence)
        self._hits[level] = self._hits[level] * self._MEMORY + right
        self._tries[level] = self._tries[level] * self._MEMORY + 1

    def _level(self, confidence: float) -> int:
        return min(int(confidence * self._LEVELS), self._LEVELS - 1)


class SmallModelDrafter(Drafter):
    """Its pages are in the same pool as the real model's, and are the first to go when room is short.

    It reads a request's text only when it is asked for a draft, a step's worth at a time. `load` is called for the
    first draft, so that it does not delay the first token, and may give None.
    """

    stops_itself = True

    def __init__(
        self, spec: ModelSpec, load: Callable[[], tuple[Model, Translator] | None], max_requests: int | None = None
    ) -> None:
        self.groups, self.max_requests, self._load = spec.cache_groups, max_requests, load
        self._context = min(spec.max_context, _MAX_CONTEXT) - MAX_DRAFT
        self._transcripts: WeakKeyDictionary[Request, Transcript] = WeakKeyDictionary()
        self._odds = Odds()
        self._model: Model | None = None

    def buffers(self) -> Iterable[Tensor]:
        return () if self._model is None else self._model.buffers()

    def preload(self) -> None:
        """Load now, so that a fault in the model is an error at once."""
        loaded = self._load()
        self._load, self._model = lambda: loaded, loaded and loaded[0]

    def propose(self, wanted: dict[Request, int], cost: float) -> Drafts:
        if self._loaded is None:
            return {}
        decoder, translator = self._loaded
        ready: dict[Request, CachedSequence] = {}
        for request in wanted:
            if request not in self._transcripts:
                self._transcripts[request] = translator.transcript(request, self._context, self.workspace.sampler)
            if self._transcripts[request].update() and (cache := self._cache(request)) is not None:
                ready[request] = cache
        self._catch_up(decoder, list(ready.values()))
        active = {request: cache for request, cache in ready.items() if _behind(cache) <= MAX_DRAFT}
        while active:
            active = self._guess(decoder, active, wanted, cost)
        for cache in ready.values():
            cache.commit(min(cache.table.length, len(cache.tokens)))
        return {request: self._worth_checking(request, cost)[: wanted[request]] for request in ready}

    def observe(self, step: Sequence[Work]) -> None:
        for work in step:
            if (transcript := self._transcripts.get(work.request)) is not None:
                for index, confidence in enumerate(transcript.confidences[: min(len(work.draft), work.accepted + 1)]):
                    self._odds.learn(confidence, index < work.accepted)
                transcript.confidences = []

    @cached_property
    def _loaded(self) -> tuple[Decoder, Translator] | None:
        if (loaded := self._load()) is None:
            return None
        self._model, translator = loaded
        return Decoder(self._model, self.workspace.decoder.max_rows), translator

    def _cache(self, request: Request) -> CachedSequence | None:
        tokens, pool = self._transcripts[request].settled, self.workspace.pool
        if request.draft_cache is not None and request.draft_cache.tokens is not tokens:
            request.release_draft()
        if request.draft_cache is None:
            table, real = PageTable(pool, self.workspace.groups), request.cache.table
            # Leave the real model room to grow, or the first thing it does would be to take these pages back.
            growth = real.peak(len(request.tokens) + 2 * PAGE) - real.held()
            if pool.has_room(table.peak(len(tokens) + 2 * PAGE) + growth):
                request.draft_cache = cache = CachedSequence(table, tokens, request.cache.salt)
                cache.restore(cache.match(len(tokens) // PAGE))
        return request.draft_cache

    def _catch_up(self, decoder: Decoder, caches: Sequence[CachedSequence]) -> None:
        """Compute settled tokens, for the sequences that have too many for their first guess to take along."""
        behind, pieces, budget = [], [], decoder.max_rows
        for cache in caches:
            table = cache.table
            count = min(budget, _behind(cache)) if _behind(cache) > min(MAX_DRAFT, budget // 4) else 0
            if not table.fits(count):
                count = min(count, PAGE - table.length % PAGE)
            if count and table.fits(count):
                behind.append(cache)
                pieces.append(cache.tokens[table.length : table.length + count])
                table.extend(count)
                cache.prepare()
                budget -= count
        if behind:
            forward(decoder, [cache.table for cache in behind], pieces, None)
        for cache in behind:
            cache.commit(cache.table.length)

    def _guess(
        self, decoder: Decoder, active: dict[Request, CachedSequence], wanted: dict[Request, int], cost: float
    ) -> dict[Request, CachedSequence]:
        """One pass of the small model, which adds a token to each transcript. Returns those that are worth another."""
        pieces: dict[Request, list[int]] = {}
        budget = decoder.max_rows
        for request, cache in active.items():
            done, tail = cache.table.length, self._transcripts[request].tail
            piece = [*cache.tokens[done:], *tail[max(0, done - len(cache.tokens)) :]]
            if len(tail) <= MAX_DRAFT and len(piece) <= budget and cache.table.fits(len(piece)):
                cache.table.extend(len(piece))
                cache.prepare()
                pieces[request], budget = piece, budget - len(piece)
        if not pieces:
            return {}
        caches = [active[request] for request in pieces]
        forward(decoder, [each.table for each in caches], list(pieces.values()), [len(each.tokens) for each in caches])
        counts = [self._transcripts[request].rows for request in pieces]
        ends = accumulate(map(len, pieces.values()))
        logits = decoder.logits([row for end, n in zip(ends, counts, strict=True) for row in range(end - n, end)])
        going = {}
        for request, cache, end in zip(pieces, caches, accumulate(counts), strict=True):
            transcript = self._transcripts[request]
            if transcript.guess(logits, end - 1) and len(transcript.guesses) < wanted[request]:
                chance = prod(map(self._odds.chance, transcript.confidences))
                if chance * self._odds.chance(0.6) >= cost:
                    cache.table.crop(len(cache.tokens) + len(transcript.tail) - 1)
                    going[request] = cache
        return going

    def _worth_checking(self, request: Request, cost: float) -> list[int]:
        """A guess that has been made costs only its row, which is taken to be half of the whole."""
        transcript = self._transcripts[request]
        chances = accumulate(map(self._odds.chance, transcript.confidences), lambda a, b: a * b)
        return transcript.guesses[: max(1, sum(chance >= cost / 2 for chance in chances))]


def _behind(cache: CachedSequence) -> int:
    return len(cache.tokens) - cache.table.length
