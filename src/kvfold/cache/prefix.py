"""Prefix reuse: a sequence starts from what others have left in the cache, and leaves its own for the next."""

import time
from collections.abc import Iterator, Sequence

from kvfold.cache.arena import Arena
from kvfold.cache.disk import DiskStore, last_use
from kvfold.cache.names import Names
from kvfold.cache.pool import Demand
from kvfold.cache.resume import ResumePoints
from kvfold.cache.snapshots import Snapshots
from kvfold.cache.spans import SpanCopies
from kvfold.cache.table import PageTable
from kvfold.formats.catalog import PAGE


class CachedSequence:
    """Ties a page table to the tokens that it holds the first `table.length` of. `tokens` is a prompt, and may grow.

    Sequences share pages only if their salts are equal. One whose salt is None neither finds pages nor offers its own.
    A step is `table.extend`, `prepare`, `plan` and the forward pass, and then `commit`.
    """

    def __init__(
        self,
        table: PageTable,
        tokens: Sequence[int],
        salt: str | None,
        store: DiskStore | None = None,
        images: Sequence[tuple[int, bytes]] = (),
    ) -> None:
        self.table, self.tokens, self.salt, self.shares = table, tokens, salt, salt is not None
        self.names = Names(tokens, salt or "", images)
        self._pool, self._store = table.pool, store
        self._published = 0
        self._started = time.time_ns()
        self._points = points = ResumePoints(len(tokens) // PAGE)
        self._resent = (len(tokens) - 1) // PAGE  # a prompt's last token is always computed
        self._snapshots = Snapshots(table.state, self.names, points, store) if table.state and self.shares else None
        self._copies = SpanCopies(table, self.names) if self._pool.format.span > 1 and self.shares else None
        self._windows = [(group, shape) for group, shape in enumerate(table.groups) if shape.window and self.shares]
        self._spared: set[bytes] = set()  # the pages that windows need at the resume points

    def name(self, page: int, group: int = 0) -> bytes:
        """The name of one of the sequence's full pages."""
        return self.names.page(page, self.table.group_ids[group])

    def restarted(self) -> "CachedSequence":
        """The same sequence with an empty table, for a pool that is being `reset`."""
        if self._snapshots is not None:
            self._snapshots.flush()
        twin = CachedSequence(
            PageTable(self._pool, self.table.all_ids), self.tokens, self.salt, self._store, self.names.images
        )
        twin._points.prompt, twin._resent = self._points.prompt, self._resent
        return twin

    def in_memory(self, page: int) -> bool:
        """Whether a page is there, and the recurrent state after it."""
        names = (self.name(page, group) for group in range(len(self.table.groups)))
        found = all(self._pool.find(name) is not None for name in names)
        return found and (self._snapshots is None or self._snapshots.in_memory(page + 1))

    def match(self, limit: int) -> int:
        """The most pages, up to `limit`, after which the sequence could go on from what is in memory or on disk."""
        points = reversed(list(self._points_with_pages(limit if self.shares else 0)))
        needs = [kept for kept in (self._snapshots, self._copies) if kept is not None]
        return next((point for point in points if all(point in kept for kept in needs)), 0)

    def held_by_others(self, pages: int) -> Demand:
        """The slots that `restore(pages)` would share with running sequences, and that so take no more room."""
        found = ((arena, self._pool.find(self.name(page, group))) for group, page, arena in self._visible(pages))
        return Demand(arena for arena, slot in found if slot is not None and arena.references[slot])

    def borrowed(self, pages: int) -> Demand:
        """The slots that `restore(pages)` needs for a moment, beside those that the table keeps."""
        return Demand(() if self._snapshots is None else (arena for arena, _ in self._snapshots.sources(pages)))

    def restore(self, pages: int) -> None:
        """Start an empty table after `pages` pages that `match` found, or after fewer if a file cannot be read."""
        self._started = time.time_ns()
        while (unreadable := self._attach(pages)) is not None:
            self.table.release()
            pages = self.match(unreadable)
        self._published = pages
        if len(self.tokens) // PAGE > self._points.prompt:
            return  # it was preempted, and the pages that it finds are its own
        if self._snapshots is not None:
            self._snapshots.branch_at(self._last_shared(pages))
        elif self._windows or self._copies:
            self._points.branches.add(self._last_shared(pages))

    def share_with(self, other: "CachedSequence", limit: int) -> None:
        """Make a resume point where `other`, which waits to reuse up to `limit` pages, leaves this sequence."""
        if self._snapshots is not None or self._windows or self._copies:
            self._points.branches.add(self.names.common_pages(other.names, limit))

    def prepare(self) -> None:
        """Take slots for the snapshots that a step will pass. They get the room that is left, so this comes last."""
        if self._snapshots is not None:
            self._snapshots.prepare(min(self.table.length, len(self.tokens)), len(self.tokens) // PAGE)

    def commit(self, length: int) -> None:
        """End a step: drop any guessed tokens beyond `length`, name what the step has completed, and settle."""
        self.table.crop(length)
        filled = self.shares and self._published < self.table.length // PAGE
        if filled:
            self._publish()  # before a window lets its pages go
        if filled and self._copies is not None:
            self._copies.publish(self._likely_points())
        self.table.settle()
        if filled and self._windows:
            self._spare_windows()
        if self._snapshots is not None:
            self._snapshots.commit()

    def release(self) -> None:
        """Give the table's slots back, between steps. What has a name stays cached."""
        if self._windows:
            self._spare_windows()
        if self._snapshots is not None:
            self._snapshots.release()
        if self._copies is not None:
            self._copies.publish([self._published])
            self._copies.discard_others([*self._likely_points(), self._published], self._published)
        self.table.release()

    def _likely_points(self) -> list[int]:
        """Where the same prompt, or one that branches from it, would be picked up."""
        return [self._resent, *self._points.branches]

    def _has(self, page: int, group: int) -> bool:
        name = self.name(page, group)
        return self._pool.find(name) is not None or (self._store is not None and name in self._store)

    def _points_with_pages(self, limit: int) -> Iterator[int]:
        """Each count of pages after which every group has what it can see: for a window, only the pages inside it."""
        since = [0] * len(self.table.groups)  # each group has every page from this one on
        for page in range(limit):
            for group, shape in enumerate(self.table.groups):
                if not self._has(page, group):
                    if shape.first_visible_page(limit * PAGE) == 0:
                        return
                    since[group] = page + 1
            firsts = (min(page, shape.first_visible_page((page + 1) * PAGE)) for shape in self.table.groups)
            if all(have <= need for have, need in zip(since, firsts, strict=True)):
                yield page + 1

    def _last_shared(self, point: int) -> int:
        """Where the prompt leaves the cached pages, which is beyond `point` if a snapshot or a window was missing."""
        groups = range(len(self.table.groups))
        while point < (len(self.tokens) - 1) // PAGE and any(self._has(point, group) for group in groups):
            point += 1
        return point

    def _publish(self) -> None:
        for page in range(self._published, self.table.length // PAGE):
            form = self.table.lasting_form(page)
            for group, arenas in enumerate(self.table.arenas):
                name, arena = self.name(page, group), arenas[form]
                slot = twin = self._pool.find(name)
                if slot is None:
                    slot = self.table.slots.item(group, form, page)
                    self._pool.name(arena, slot, name)
                else:  # another sequence got there first, and one copy is enough
                    self._pool.share(arena, slot)
                    self.table.adopt(group, page, slot)
                self._keep(name, arena, slot, page, computed=twin is None)
            self._published = page + 1

    def _spare_windows(self) -> None:
        """Pages that slide out of a window are the first to be evicted. Make an exception for the resume points."""
        spared = {
            self.name(page, group): self._points.is_likely(point, self._published)  # a likelier point comes later
            for point in self._points.up_to(self._published)
            for group, shape in self._windows
            for page in range(shape.first_visible_page(point * PAGE), point)
        }
        for name in self._spared - spared.keys():
            self._pool.touch(name, evict_first=True)
        for name, likely in spared.items():
            if likely:
                self._pool.touch(name)
            else:
                self._pool.ration(name)
        self._spared = set(spared)

    def _visible(self, pages: int) -> Iterator[tuple[int, int, Arena]]:
        """The (group, page, arena) of each page that the token after `pages` pages can see."""
        for group, shape in enumerate(self.table.groups):
            for page in range(shape.first_visible_page(pages * PAGE), pages):
                yield group, page, self.table.arenas[group][self.table.lasting_form(page)]

    def _attach(self, pages: int) -> int | None:
        """Adopt the state and the visible pages. If one cannot be read, return the most pages that do without it."""
        self.table.start_at(pages)
        # What is in memory comes first, or the room for the rest could be made by evicting it.
        if self._copies is not None:
            self._copies.restore(pages)
        on_disk = []
        for group, page, arena in self._visible(pages):
            name = self.name(page, group)
            if (slot := self._pool.find(name)) is None:
                on_disk.append((group, page, arena))
            else:
                self._pool.share(arena, slot)
                self.table.adopt(group, page, slot)
                self._keep(name, arena, slot, page)
        if self._snapshots is not None and not self._snapshots.restore(pages, self._started):
            return pages - 1
        return min(self._read(on_disk), default=None)

    def _read(self, places: list[tuple[int, int, Arena]]) -> list[int]:
        """Adopt each (group, page, arena) from the disk, and return the pages that could not be read."""
        if self._store is None or not places:
            return [page for _, page, _ in places]
        names, taken, unreadable = [self.name(page, group) for group, page, _ in places], [], []
        for group, page, arena in places:  # all before any is read, since an arena moves when it grows
            self.table.adopt(group, page, slot := self._pool.take(arena))
            taken.append((page, arena, slot))
        results = self._store.read_all(names, [arena.slots[slot] for _, arena, slot in taken])
        for name, (page, arena, slot), whole in zip(names, taken, results, strict=True):
            if whole:
                self._pool.name(arena, slot, name)
                self._keep(name, arena, slot, page)
            else:
                unreadable.append(page)
        return unreadable

    def _keep(self, name: bytes, arena: Arena, slot: int, page: int, *, computed: bool = False) -> None:
        if self._store is not None:
            self._store.keep(name, arena.slots[slot], last_use(self._started, page), computed=computed)
