"""Snapshots: copies of a recurrent state at page boundaries, from which a later prompt can go on.

A snapshot is named, evicted and stored as a page is. No sequence holds one for longer than a step, and none is taken
without room, so they never stand in a request's way. A *point* is a count of pages, as in `resume.py`.

A snapshot is as large as the model's state, so only those that last go to disk: a prompt's as they are taken, and a
reply's when it ends. Each turn of a chat removes the earlier ones that are no longer needed, unless prompts branch
there. All but the last of a reply's count as a day older than they are, so the disk's cap takes them first. In a full
cache, those at neither an end nor a branch go first once they take a quarter of it.

A prompt that leaves exactly at a snapshot cannot be told from a chat's next turn, so it counts as a branch only if it
is at least twice as deep as the last one.
"""

import time
from collections.abc import Iterable

import torch

from kvfold.cache.arena import Arena, copy_into
from kvfold.cache.disk import DiskStore, last_use
from kvfold.cache.names import Names
from kvfold.cache.pool import Demand
from kvfold.cache.resume import ResumePoints
from kvfold.cache.state import LiveState
from kvfold.formats.catalog import PAGE

_MARK = torch.empty(0, dtype=torch.uint8)  # a mark's file has only a name
_DAY = 24 * 3600 * 10**9


class Snapshots:
    """Keeps one at each of a sequence's resume points, and discards the others along it, whoever took them.

    One at a branch is *marked*, so that the sequences which pass it later leave it alone.
    """

    def __init__(self, state: LiveState, names: Names, points: ResumePoints, store: DiskStore | None) -> None:
        self._state, self._names, self._points = state, names, points
        self._pool, self._store = state.pool, store
        self._behind: set[int] = set()  # the points that the state has passed, and that may have one
        self._marks: list[int] = []  # those of them that were marked when it started
        self._started = time.time_ns()

    def __contains__(self, point: int) -> bool:
        return all(slot is not None or self._on_disk(name) for _, name, slot in self._places(point))

    def in_memory(self, point: int) -> bool:
        return all(slot is not None for _, _, slot in self._places(point))

    def sources(self, point: int) -> list[tuple[Arena, int]]:
        """The slots that `restore` would copy from."""
        return [(arena, slot) for arena, _, slot in self._places(point) if slot is not None]

    def restore(self, point: int, started: int) -> bool:
        """Start the live state from a snapshot. If that fails, the caller releases the state."""
        self._started = started
        if not point:
            return True
        sources = self.sources(point)
        if not self._pool.has_room(self._state.demand() + Demand(arena for arena, _ in sources)):
            return False
        for source in sources:  # or the room for the live state could be made by evicting them
            self._pool.share(*source)
        self._state.start(point * PAGE)
        for source in sources:
            self._pool.release(*source)
        whole = True
        for (arena, name, slot), live in zip(self._places(point), self._state.contents(), strict=True):
            if slot is not None:
                copy_into(live, arena.slots[slot])
            else:  # even after a failure: a damaged file is written again only once a read has removed it
                whole &= self._store is not None and self._store.read(name, live)
        self._behind = {each for each in range(1, point + 1) if each in self} if whole else set()
        return whole

    def branch_at(self, point: int) -> None:
        """Learn, just after `restore`, that the prompt leaves the cached pages at `point`."""
        self._marks = marks = sorted(filter(self._is_marked, self._behind))
        # A prompt that leaves at a snapshot looks just like a chat's next turn. A mark for every turn would be too
        # many, and with none a shared system prompt would be lost, so each such mark is twice as deep as the last.
        if point > self._reached + 1 or point >= 2 * max(marks, default=0) or point in marks:
            self._points.branches.add(point)
            if point == self._reached:
                self._copy_state()  # if it came from disk, the next prompt to branch here need not read it
                self._renew([point])

    def prepare(self, length: int, end: int) -> None:
        """Take slots for a step that brings the state to `length` tokens, in a sequence of `end` pages so far."""
        if passing := range(self._reached + 1, length // PAGE + 1):
            self._reserve(point for point in reversed(self._points.up_to(end)) if point in passing)

    def commit(self) -> None:
        """Name what the step has saved, and discard what that makes needless."""
        if not self._state.saves:
            return
        saved, points = self._publish(), self._points.up_to(self._reached)
        self._renew(points)
        # Most of a reply's are discarded before it ends, so they wait for `release`.
        self._write(point for point in saved if point <= self._points.prompt)
        if self._reached >= self._points.prompt:  # until then, an earlier turn's may be the best there is
            for point in self._behind.difference(points):
                self._discard(point)

    def release(self) -> None:
        """Leave the snapshots for others, between steps."""
        if self._reached < self._points.prompt:
            self._copy_state()  # a prompt that is sent again goes on from where this one was stopped
        self._renew(self._marks + self._points.up_to(self._reached))  # a long chat keeps its system prompt fresh
        self.flush()

    def flush(self) -> None:
        """See that the snapshots are on disk. This is safe even after a step was interrupted."""
        self._write({*self._marks, *self._points.up_to(self._reached)})

    @property
    def _reached(self) -> int:
        return self._state.length // PAGE

    def _reserve(self, points: Iterable[int]) -> None:
        for point in points:
            self._behind.add(point)
            if not self.in_memory(point) and self._pool.has_room(Demand(self._state.snapshots)):
                self._state.saves[point * PAGE] = [self._pool.take(arena) for arena in self._state.snapshots]

    def _publish(self) -> list[int]:
        points = sorted(length // PAGE for length in self._state.saves)
        for point in points:
            for (arena, name, twin), slot in zip(self._places(point), self._state.saves.pop(point * PAGE), strict=True):
                if twin is None:
                    self._pool.name(arena, slot, name)
                self._pool.release(arena, slot)
        return points

    def _copy_state(self) -> None:
        """Take a snapshot outside a step, if the state is at a page boundary."""
        if self._state.length == self._reached * PAGE > 0:
            self._reserve([self._reached])
        if slots := self._state.saves.get(self._state.length):
            for arena, slot, live in zip(self._state.snapshots, slots, self._state.contents(), strict=True):
                copy_into(arena.slots[slot], live)
            self._publish()

    def _renew(self, points: Iterable[int]) -> None:
        """Count the snapshots as used in that order, and mark those at branches."""
        for point in points:
            for _, name, slot in self._places(point):
                if slot is not None and point in self._points.branches:
                    self._pool.marked.add(name)
                if name in self._pool.marked or self._points.is_likely(point, self._reached):
                    self._pool.touch(name)
                else:
                    self._pool.ration(name)

    def _write(self, points: Iterable[int]) -> None:
        if self._store is None:
            return
        for point in points:
            used = last_use(self._started, point)
            if point > self._points.prompt and not self._points.is_likely(point, self._reached):
                used -= _DAY  # a chat that drops its replies leaves these at every turn, so they make way first
            for arena, name, slot in self._places(point):
                if slot is None or name in self._store:
                    self._store.touch(name, used)
                else:
                    self._store.keep(name, arena.slots[slot], used)
            if self._is_marked(point):
                self._store.keep(self._names.branch(point, self._state.group_ids[0]), _MARK, used)

    def _discard(self, point: int) -> None:
        self._behind.remove(point)
        if not self._is_marked(point):
            for _, name, _ in self._places(point):
                if self._store is not None:
                    self._store.discard(name)
                self._pool.discard(name)

    def _is_marked(self, point: int) -> bool:
        group = self._state.group_ids[0]
        in_memory = self._names.snapshot(point, group) in self._pool.marked
        return in_memory or self._on_disk(self._names.branch(point, group))

    def _on_disk(self, name: bytes) -> bool:
        return self._store is not None and name in self._store

    def _places(self, point: int) -> list[tuple[Arena, bytes, int | None]]:
        """For each group: the snapshot's arena, its name, and its slot if it is in memory."""
        names = [self._names.snapshot(point, group) for group in self._state.group_ids]
        return list(zip(self._state.snapshots, names, map(self._pool.find, names), strict=True))
