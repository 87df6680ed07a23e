"""What the drafters that start from the real model's hidden states have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from kvfold.engine.drafting.drafter import Drafter, Drafts
from kvfold.engine.drafting.small_model import Odds
from kvfold.engine.drafting.sparse_draw import draw_among
from kvfold.engine.request import Request, Work
from kvfold.engine.sampling import NO_TOKEN, Floats
from kvfold.errors import KvfoldError
from kvfold.kernels.batch import AnyBatch
from kvfold.models import Model, Progress
from kvfold.models.compute.head_decoder import HeadDecoder
from kvfold.models.compute.head_scores import Ids, Scorer, choose_scorer
from kvfold.models.files.heads import FoundHead

MAX_ROWS = 256  # of a pass: one for each request that can run at once
_LEARNED_TOKENS = 4096  # from the end of a prompt


class Row(NamedTuple):
    """A head's input: a token, and the state that it was drawn from."""

    token: int
    position: int
    state: Floats


@dataclass(frozen=True)
class _Loaded:
    head: Model
    decoder: HeadDecoder
    scorer: Scorer


class HeadDrafter(Drafter):
    """The head is loaded for the first draft, so that it does not delay the first token.

    If that fails, `give_up` is told why, and there are no drafts.
    """

    def __init__(
        self, found: FoundHead, model: Model, give_up: Callable[[KvfoldError], None], max_requests: int | None = None
    ) -> None:
        self.groups, self.max_requests = found.spec.cache_groups, max_requests
        self._found: FoundHead | None = found
        self._model, self._give_up = model, give_up
        self._loaded: _Loaded | None = None
        self._odds = Odds()
        self._confidences: WeakKeyDictionary[Request, list[float]] = WeakKeyDictionary()
        self._learned: WeakKeyDictionary[Request, int] = WeakKeyDictionary()  # tokens that the scorer has been shown

    def load(self, progress: Progress | None = None) -> None:
        if self._found is not None:
            try:
                head = self._found.load(self._model, progress)
                scorer = choose_scorer(head, self._model, MAX_ROWS)
                self._loaded = _Loaded(head, HeadDecoder(head, self._model, MAX_ROWS), scorer)
            except KvfoldError as error:
                self._give_up(error)
            self._found = None

    def buffers(self) -> Iterable[Tensor]:
        return () if self._loaded is None else [*self._loaded.head.buffers(), *self._loaded.scorer.buffers()]

    def observe(self, step: Sequence[Work]) -> None:
        for work in step:
            for index, confidence in enumerate(self._confidences.pop(work.request, [])[: len(work.draft)]):
                if index <= work.accepted:
                    self._odds.learn(confidence, index < work.accepted)

    def propose(self, wanted: dict[Request, int], cost: float) -> Drafts:
        self.load()
        if self._loaded is None:
            return {}
        decoder, scorer = self._loaded.decoder, self._loaded.scorer
        active = {request: rows for request in wanted if (rows := self._first_rows(request, decoder))}
        drafts: Drafts = {request: [] for request in active}
        for request in active:
            self._confidences[request] = []
            self._teach(scorer, request)
        while active:
            features, states = self._forward(decoder, active)
            lasts = [end - 1 for end in accumulate(map(len, active.values()))]
            scored, active = zip(active, lasts, scorer.score(features[lasts]), strict=True), {}
            for request, last, (ids, logits) in scored:
                draft = drafts[request]
                if self._guess(request, draft, ids, logits) and len(draft) < wanted[request]:
                    chance = prod(map(self._odds.chance, self._confidences[request])) * self._odds.chance(0.6)
                    if chance >= cost and (row := self._next_row(request, draft, states[last])):
                        active[request] = [row]
        for request in drafts:
            self._end(request)
        return drafts

    @abstractmethod
    def _first_rows(self, request: Request, decoder: HeadDecoder) -> list[Row]:
        """The rows that give a request's first guess, or none if it cannot have one."""

    @abstractmethod
    def _next_row(self, request: Request, draft: list[int], state: Floats) -> Row | None: ...

    @abstractmethod
    def _batches(self, pieces: dict[Request, list[Row]]) -> Sequence[AnyBatch]: ...

    def _end(self, request: Request) -> None:
        """Called when a request's draft is complete."""

    def _forward(self, decoder: HeadDecoder, pieces: dict[Request, list[Row]]) -> tuple[Floats, Floats]:
        tokens, positions, states = zip(*(row for rows in pieces.values() for row in rows), strict=True)
        return decoder.forward(tokens, positions, states, self._batches(pieces))

    def _teach(self, scorer: Scorer, request: Request) -> None:
        """All requests share the scorer. One with a salt teaches it nothing, or others' speed could betray its text."""
        if not request.sampling.options.cache_salt:
            scorer.learn(request.tokens[self._learned.get(request, -_LEARNED_TOKENS) :])
            self._learned[request] = len(request.tokens)

    def _guess(self, request: Request, draft: list[int], ids: Ids, logits: Floats) -> bool:
        """Add a token, drawn with the random numbers that the real model will use. Says whether another can follow."""
        token, confidence = draw_among(ids, logits, request.sampling, len(request.tokens) + len(draft))
        if token == NO_TOKEN:
            return False
        draft.append(token)
        self._confidences[request].append(confidence)
        return token not in request.rules.eos_ids


def kept_rows(step: Sequence[Work]) -> Iterator[tuple[Request, range]]:
    """For each request that goes on, the step's rows that stayed in its cache. They are its table's last tokens."""
    first = 0
    for work in step:
        if work.request.reply.finish_reason is None and work.request.error is None:
            yield work.request, range(first, first + work.count + work.accepted)
        first += work.count + len(work.draft)
