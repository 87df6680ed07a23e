"""What the engine asks of a drafter, and what a drafter may ask of the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from kvfold.cache.group import Group
from kvfold.cache.pool import CachePool
from kvfold.cache.table import PageTable, plan
from kvfold.engine.request import Request, Work
from kvfold.engine.sampling import Sampler
from kvfold.models import Decoder

MAX_DRAFT = 12
Drafts = dict[Request, list[int]]


@dataclass(frozen=True)
class Workspace:
    """What the engine lends a drafter."""

    pool: CachePool
    groups: range  # the pool's groups that were made for `Drafter.groups`
    sampler: Sampler
    decoder: Decoder  # the real model's


class Drafter(ABC):
    groups: Sequence[Group] = ()  # a cache of its own, for `Request.draft_cache`
    held_inputs = MAX_DRAFT  # the most guesses whose inputs a recurrent state must hold
    max_requests: int | None = None  # it is not asked in a step with more
    stops_itself = False  # it judges each guess, so it needs no limit from the rate of acceptance
    workspace: Workspace

    def start(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def buffers(self) -> Iterable[Tensor]:
        """The memory that its weights take."""
        return ()

    @abstractmethod
    def propose(self, wanted: dict[Request, int], cost: float) -> Drafts:
        """Up to that many tokens for each request, whose table covers exactly its tokens and is left so.

        A guess takes as long as `cost` tokens do, so a drafter that can judge its chances stops when they are less.
        """

    def observe(self, step: Sequence[Work]) -> None:  # noqa: B027
        """Called after every step, while the real decoder still holds that step's rows."""


def forward(
    decoder: Decoder, tables: Sequence[PageTable], pieces: Sequence[Sequence[int]], certain: Sequence[int] | None
) -> None:
    """Compute the last tokens of each table, which are `pieces`. `certain` is as in `plan`."""
    last = decoder.model.spec.vocab - 1
    spans = (range(table.length - len(piece), table.length) for table, piece in zip(tables, pieces, strict=True))
    tokens, positions = [min(token, last) for piece in pieces for token in piece], [at for span in spans for at in span]
    decoder.forward(tokens, positions, plan(tables, [len(piece) for piece in pieces], certain))
