"""A sequence's page table, and the batches that kernels read.

One step of a model is `extend` on each table, `plan`, the forward pass, `crop` if tokens were rejected, and `settle`.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

import numpy as np

from kvfold.cache.arena import Arena
from kvfold.cache.group import PageGroup
from kvfold.cache.pool import OPEN, PACKED, CachePool, Demand
from kvfold.cache.state import LiveState, plan_scans
from kvfold.errors import KvfoldError
from kvfold.formats.catalog import PAGE
from kvfold.formats.pages import reopen
from kvfold.kernels.batch import AnyBatch, Batch, Indices

_NO_SEALS: Indices = np.empty((0, 2), np.int32)


class PageTable:
    """The slots that hold one sequence's tokens, in each of `groups` (by default, all of the pool's).

    Tables may share slots. A shared or named page is copied before it is written to. The recurrent groups are in
    `state`, and the attributes that are indexed by group leave them out.
    """

    def __init__(self, pool: CachePool, groups: Sequence[int] | None = None) -> None:
        self.pool = pool
        self.all_ids = sorted(range(len(pool.groups)) if groups is None else groups)
        paged = {index: group for index in self.all_ids if isinstance(group := pool.groups[index], PageGroup)}
        recurrent = [index for index in self.all_ids if index not in paged]
        self.state = LiveState(pool, recurrent) if recurrent else None
        self.group_ids, self.groups = list(paged), list(paged.values())
        self.arenas = [pool.arenas[index] for index in self.group_ids]
        self.length = 0
        self.slots: Indices = np.full((len(self.groups), 2, 8), -1, np.int32)  # [group, form, page]
        self._windowed = [(group, shape) for group, shape in enumerate(self.groups) if shape.window is not None]
        self._first = [0] * len(self.groups)  # earlier pages have slid out of the group's window
        self._settled = 0  # earlier pages have only their lasting form

    def lasting_form(self, page: int) -> int:
        """The form in which a full page is kept."""
        format = self.pool.format
        return PACKED if format.packs and (page or not format.keeps_first_page) else OPEN

    def demand(self, count: int) -> Demand:
        """The slots that `extend(count)` would take."""
        demand = Demand() if self.state is None else self.state.demand()
        for group, form, _ in self._missing(count):
            demand[self.arenas[group][form]] += 1
        return demand

    def fits(self, count: int) -> bool:
        """Whether the pool has room for `extend(count)`."""
        started = self.state is None or self.state.slots
        return bool(started and not self._missing(count)) or self.pool.has_room(self.demand(count))

    def peak(self, length: int) -> Demand:
        """The slots that suffice to compute `length` tokens from nothing, a page at a time."""
        demand = Demand(() if self.state is None else self.state.live)
        for group, arenas in zip(self.groups, self.arenas, strict=True):
            demand.update(dict(zip(arenas, group.peak_slots(self.pool.format, length), strict=True)))
        return demand

    def held(self) -> Demand:
        """The slots that the table holds."""
        counts = (self.slots >= 0).sum(axis=2).ravel().tolist()
        held = Demand(dict(zip(chain(*self.arenas), counts, strict=True)))
        if self.state is not None:
            held.update(arena for arena, _ in self.state.references())
        return held

    def extend(self, count: int) -> None:
        """Make room for `count` more tokens: f16 pages to append them to, and packed ones for the pages they fill."""
        if self.state is not None and not self.state.slots:
            self.state.start()
        self._take(self._missing(count))
        self.length += count

    def unshare(self) -> None:
        """Copy a shared page that is partly full now, and not when the next token is written to it."""
        self._take(self._shared())

    def settle(self, keep: int = 0) -> None:
        """Give back the f16 copies of earlier spans' pages, and pages that have slid out of a window.

        What is needed to `crop` up to `keep` tokens exactly stays.
        """
        position = max(0, self.length - keep)
        for page in range(self._settled, self.pool.format.span_start(position // PAGE)):
            if self.lasting_form(page) == PACKED:
                for group in range(len(self.groups)):
                    self._drop(group, OPEN, page)
            self._settled = page + 1
        for group, shape in self._windowed:
            for page in range(self._first[group], shape.first_visible_page(position)):
                self._drop(group, OPEN, page, evict_first=True)
                self._drop(group, PACKED, page, evict_first=True)
                self._first[group] = page + 1

    def crop(self, length: int) -> None:
        """Forget the tokens from `length` on. A page that has lost its f16 copy reopens from its dequantized values."""
        if length >= self.length:
            return
        if self.state is not None and length < self.state.length:
            raise KvfoldError(
                f"cannot crop the cache to {length} tokens: its recurrent state has taken in {self.state.length}"
            )
        for group, shape in self._windowed:
            if length and shape.first_visible_page(length) < self._first[group]:
                raise KvfoldError(
                    f"cannot crop the cache from {self.length} tokens to {length}: "
                    f"the tokens before that have left the attention window of {shape.window}"
                )
        # Later pages are let go first, so that they are evicted first: a page is of no use without those before it.
        for page in reversed(range(-(-length // PAGE), -(-self.length // PAGE))):
            for group in range(len(self.groups)):
                self._drop(group, OPEN, page)
                self._drop(group, PACKED, page)
        if length % PAGE:
            for group in range(len(self.groups)):
                self._unseal(group, length // PAGE)
        self.length = length
        self._settled = min(self._settled, self.pool.format.span_start(length // PAGE))
        self._first = [min(first, length // PAGE) for first in self._first]

    def release(self) -> None:
        """Give every slot back. The table is then empty, and can be used again."""
        if self.state is not None:
            self.state.release()
        self.crop(0)

    def fork(self) -> "PageTable":
        """A table of the same tokens. No page is copied until one of the two writes to it."""
        if self.state is not None:
            raise KvfoldError("a cache with recurrent state cannot be forked")
        twin = PageTable(self.pool, self.all_ids)
        twin.length, twin.slots = self.length, self.slots.copy()
        twin._first, twin._settled = self._first.copy(), self._settled
        for arena, slot in self.references():
            self.pool.share(arena, slot)
        return twin

    def start_at(self, pages: int) -> None:
        """Make an empty table `pages` long. The caller then `adopt`s each page that the next token can see."""
        self._widen(pages)
        self.length, self._settled = pages * PAGE, self.pool.format.span_start(pages)
        self._first = [shape.first_visible_page(self.length) for shape in self.groups]

    def adopt(self, group: int, page: int, slot: int, form: int | None = None) -> None:
        """Make `slot` a full page's lasting form, or `form`. The table takes over one of the caller's references."""
        form = self.lasting_form(page) if form is None else form
        self._drop(group, form, page)
        self.slots[group, form, page] = slot

    def references(self) -> Iterator[tuple[Arena, int]]:
        """Every slot that the table holds."""
        for arenas, rows in zip(self.arenas, self.slots, strict=True):
            for arena, row in zip(arenas, rows, strict=True):
                yield from ((arena, slot) for slot in row[row >= 0].tolist())
        if self.state is not None:
            yield from self.state.references()

    def _missing(self, count: int) -> list[tuple[int, int, int]]:
        """The (group, form, page) of each slot that `count` more tokens need."""
        page, offset = divmod(self.length, PAGE)
        missing = self._shared() if count else []
        if offset and offset + count < PAGE:
            return missing
        end, groups = self.length + count, range(len(self.groups))
        started = range(page + bool(offset), -(-end // PAGE))
        sealed = [full for full in range(page, end // PAGE) if self.lasting_form(full) == PACKED]
        missing += [(group, OPEN, new) for group in groups for new in started]
        return missing + [(group, PACKED, full) for group in groups for full in sealed]

    def _shared(self) -> list[tuple[int, int, int]]:
        """The (group, form, page) of each slot that is partly full, and must be copied before it is written to."""
        page, offset = divmod(self.length, PAGE)
        shared = []
        for group, (arena, _) in enumerate(self.arenas if offset else ()):
            slot = self.slots.item(group, OPEN, page)
            if arena.references[slot] > 1 or slot in arena.names:
                shared.append((group, OPEN, page))
        return shared

    def _take(self, missing: list[tuple[int, int, int]]) -> None:
        for group, form, page in missing:
            arena = self.arenas[group][form]
            self._widen(page + 1)
            slot, shared = self.pool.take(arena), self.slots.item(group, form, page)
            if shared >= 0:
                arena.slots[slot] = arena.slots[shared]
                self.pool.release(arena, shared)
            self.slots[group, form, page] = slot

    def _unseal(self, group: int, page: int) -> None:
        opened, packed = self.arenas[group]
        if self.slots[group, OPEN, page] < 0:
            self.slots[group, OPEN, page] = slot = self.pool.take(opened)
            source = packed.slots[self.slots.item(group, PACKED, page)]
            opened.slots[slot] = reopen(self.groups[group].layout(self.pool.format), source)
        self._drop(group, PACKED, page)

    def _drop(self, group: int, form: int, page: int, *, evict_first: bool = False) -> None:
        slot = self.slots.item(group, form, page)
        if slot >= 0:
            self.slots[group, form, page] = -1
            self.pool.release(self.arenas[group][form], slot, evict_first=evict_first)

    def _widen(self, pages: int) -> None:
        if pages > self.slots.shape[2]:
            self.slots = np.pad(self.slots, ((0, 0), (0, 0), (0, pages)), constant_values=-1)


def plan(
    tables: Sequence[PageTable], counts: Sequence[int], certain: Sequence[int] | None = None
) -> Sequence[AnyBatch]:
    """One batch a group, for a step that computes the last `counts[s]` tokens of each `tables[s]`.

    The tables share a pool and groups, and have just been extended by those counts. The step must be run, once. After
    it, a recurrent table can be cropped only among guesses: its tokens from `certain[s]` on, and by default none.
    """
    first, paged = tables[0], plan_pages(tables, counts)
    if first.state is None:
        return paged
    states, lengths = [table.state for table in tables if table.state], [table.length for table in tables]
    scans = plan_scans(states, lengths, counts, certain or lengths)
    batches: dict[int, AnyBatch] = dict(zip(first.group_ids, paged, strict=True))
    batches.update(zip(first.state.group_ids, scans, strict=True))
    return [batches[index] for index in first.all_ids]


def plan_pages(tables: Sequence[PageTable], counts: Sequence[int]) -> list[Batch]:
    """As `plan`, for the groups that have pages."""
    lengths = [table.length for table in tables]
    width = max(1, -(-max(lengths) // PAGE))
    if len(tables) == 1:
        slots = tables[0].slots[:, :, None, :width].copy()
    else:
        slots = np.full((len(tables[0].groups), 2, len(tables), width), -1, np.int32)
        for sequence, table in enumerate(tables):
            own = table.slots[:, :, :width]
            slots[:, :, sequence, : own.shape[2]] = own
    starts = np.array([0, *accumulate(counts)], np.int32)
    ends = np.array(lengths, np.int32)
    batches = []
    for group, index in enumerate(tables[0].group_ids):
        opened, packed = slots[group, OPEN], slots[group, PACKED]
        appends: list[int] = []
        seals = []
        for sequence, length in enumerate(lengths):
            position = length - counts[sequence]
            while position < length:
                page, offset = divmod(position, PAGE)
                slot, size = opened.item(sequence, page), min(PAGE - offset, length - position)
                appends += range(slot * PAGE + offset, slot * PAGE + offset + size)
                if offset + size == PAGE and (target := packed.item(sequence, page)) >= 0:
                    seals.append((slot, target))
                position += size
        sealing = np.array(seals, np.int32) if seals else _NO_SEALS
        pages = tables[0].pool.pages[index]
        batches.append(Batch(pages, starts, ends, opened, packed, np.array(appends, np.int32), sealing))
    return batches
