"""Drafts from Qwen3.5's multi-token-prediction head: one attention layer, with a cache of its own."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kvfold.cache.prefix import CachedSequence
from kvfold.cache.table import PageTable, plan
from kvfold.engine.drafting.drafter import MAX_DRAFT, Workspace
from kvfold.engine.drafting.head import MAX_ROWS, HeadDrafter, Row, kept_rows
from kvfold.engine.request import Request, Work
from kvfold.engine.sampling import Floats
from kvfold.formats.catalog import PAGE
from kvfold.kernels.batch import AnyBatch
from kvfold.models.compute.head_decoder import HeadDecoder

MAX_REQUESTS = MAX_ROWS // (2 * MAX_DRAFT)  # so that one pass holds all their last drafts
_RECENT = 192  # states that a request keeps for the head to read


class _State(NamedTuple):
    position: int
    values: Floats
    finished: bool  # a prompt's rows skip the model's tail, and go through it only when a draft needs them


class MtpDrafter(HeadDrafter):
    """It reads only the end of a prompt, and of that only what the model computed and did not find cached.

    Its pages therefore have no names. They are the first to go when room is short, and it then starts again empty.
    """

    def start(self, workspace: Workspace) -> None:
        super().start(workspace)
        self._unread: WeakKeyDictionary[Request, deque[_State]] = WeakKeyDictionary()
        self._certain: WeakKeyDictionary[Request, int] = WeakKeyDictionary()  # each cache's length without guesses

    def observe(self, step: Sequence[Work]) -> None:
        super().observe(step)
        if len(step) > MAX_REQUESTS:
            self._unread.clear()
            return
        decoder = self.workspace.decoder
        finished, residuals = decoder.sampled_states(), decoder.residuals()
        for request, rows in kept_rows(step):
            unread = self._unread.setdefault(request, deque(maxlen=_RECENT))
            offset = request.cache.table.length - rows.stop
            while unread and unread[-1].position >= offset + rows.start:  # it was preempted
                unread.pop()
            for row in rows[-_RECENT:]:
                state = finished[row] if row in finished else residuals[row].copy()
                unread.append(_State(offset + row, state, row in finished))

    def _first_rows(self, request: Request, decoder: HeadDecoder) -> list[Row]:
        unread = self._unread.get(request)
        if not unread or unread[-1].position != len(request.tokens) - 2 or not self._extend(request, len(unread)):
            return []
        raw = [state.values for state in unread if not state.finished]
        finished = iter(decoder.finish(raw) if raw else ())
        rows = [Row(request.tokens[at + 1], at + 1, values if done else next(finished)) for at, values, done in unread]
        unread.clear()
        table = _table(request)
        self._certain[request] = table.length
        if len(rows) > 2 * MAX_DRAFT:  # too many to share a pass
            table.crop(table.length - 1)
            self._forward(decoder, {request: rows[:-1]})
            table.extend(1)
            return rows[-1:]
        return rows

    def _next_row(self, request: Request, draft: list[int], state: Floats) -> Row | None:
        return Row(draft[-1], len(request.tokens) + len(draft) - 1, state) if self._extend(request, 1) else None

    def _batches(self, pieces: dict[Request, list[Row]]) -> Sequence[AnyBatch]:
        return plan([_table(request) for request in pieces], [len(rows) for rows in pieces.values()])

    def _end(self, request: Request) -> None:
        assert request.draft_cache is not None
        request.draft_cache.commit(self._certain[request])

    def _extend(self, request: Request, count: int) -> bool:
        """Make room for that many rows, if there is any."""
        if request.draft_cache is None:
            table, real = PageTable(self.workspace.pool, self.workspace.groups), request.cache.table
            # Leave the real model room to grow, or the first thing it does would be to take these pages back.
            growth = real.peak(len(request.tokens) + 2 * PAGE) - real.held()
            if not self.workspace.pool.has_room(table.demand(count + PAGE) + growth):
                return False
            request.draft_cache = CachedSequence(table, (), None)
        if fits := _table(request).fits(count):
            _table(request).extend(count)
        return fits


def _table(request: Request) -> PageTable:
    assert request.draft_cache is not None
    return request.draft_cache.table
