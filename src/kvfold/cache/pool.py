"""The page pool: every slot of a cache, under one limit in bytes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from kvfold.cache.arena import Arena
from kvfold.cache.group import CacheGroup
from kvfold.errors import ContextLengthError
from kvfold.formats.catalog import KvFormat
from kvfold.kernels.batch import Pages

OPEN, PACKED = 0, 1  # the forms of a page
Demand = Counter[Arena]  # slots wanted of each arena

_FIRST_RESERVATION = 4 << 30  # address space for an arena with no limit; outgrowing it costs a copy


class PagePool:
    """Hands out reference-counted slots. Not thread-safe.

    A full page can be given a *name*. It then outlives its last reference, until its room is needed: the page that
    was let go longest ago is evicted first.

    `limit` caps the bytes of all arenas together. On the host they share it freely, and free slots give their memory
    back before another arena takes more. A GPU commits memory when it is allocated, so there the limit is divided
    once, aiming at `open_slots` f16 slots a group, and no address ever changes. With no limit, arenas grow as needed.
    """

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        format: KvFormat,
        device: torch.device,
        *,
        limit: int | None = None,
        open_slots: int = 64,
    ) -> None:
        self.groups, self.format, self.limit = tuple(groups), format, limit
        self.on_evict: Callable[[bytes], None] | None = None  # told a page's name while its bytes are still there
        self.arenas: list[tuple[Arena, Arena]] = []  # [group][form]
        for group, counts in zip(groups, _capacities(groups, format, device, limit, open_slots), strict=True):
            layout, heads = group.layout(format), (group.layers, group.kv_heads)
            opened = Arena((*heads, layout.open_bytes), counts[OPEN], device)
            packed = Arena((*heads, layout.packed_bytes), counts[PACKED] if format.packs else 0, device)
            self.arenas.append((opened, packed))
        self.pages = self._describe()  # [group], what kernels are given
        self._all = [arena for pair in self.arenas for arena in pair]
        self._named: dict[bytes, tuple[Arena, int]] = {}
        self._clock = 0

    @property
    def used_bytes(self) -> int:
        """Pages that are held or idle."""
        return sum(arena.used * arena.slot_bytes for arena in self._all)

    @property
    def held_bytes(self) -> int:
        return sum(arena.held * arena.slot_bytes for arena in self._all)

    @property
    def resident_bytes(self) -> int:
        """Used pages, and free ones whose memory is kept for the next."""
        return sum((arena.used + arena.warm) * arena.slot_bytes for arena in self._all)

    def has_room(self, demand: Demand, *, when_empty: bool = False) -> bool:
        """Whether that many slots can be taken, if idle pages are evicted."""
        if self.limit is None or not demand:
            return True
        counts = [(arena, demand[arena] + (0 if when_empty else arena.held)) for arena in self._all]
        return sum(n * arena.slot_bytes for arena, n in counts) <= self.limit and all(
            n <= arena.capacity for arena, n in counts
        )

    def take(self, arena: Arena) -> int:
        """A slot with one reference, and whatever bytes were last in it."""
        if self.limit is not None:
            self._make_room(arena, self.limit - arena.slot_bytes)
        elif arena.used == arena.capacity:
            arena.grow()
            self.pages = self._describe()
        return arena.take()

    def share(self, arena: Arena, slot: int) -> None:
        arena.references[slot] += 1
        arena.idle.pop(slot, None)

    def release(self, arena: Arena, slot: int, *, evict_first: bool = False) -> None:
        arena.references[slot] -= 1
        if arena.references[slot]:
            return
        if slot not in arena.names:
            arena.free(slot)
            return
        self._clock += 1
        arena.idle[slot] = -self._clock if evict_first else self._clock
        arena.idle.move_to_end(slot, last=not evict_first)

    def name(self, arena: Arena, slot: int, name: bytes) -> None:
        """Give a held page a name that no other has. It must never be written to again."""
        self._named[name] = arena, slot
        arena.names[slot] = name

    def find(self, name: bytes) -> int | None:
        """The slot of a named page."""
        place = self._named.get(name)
        return None if place is None else place[1]

    def reset(self) -> None:
        """Drop every reference, and keep the named pages. This repairs a pool that was interrupted at any point."""
        for arena in self._all:
            arena.reset({slot: name for name, (owner, slot) in self._named.items() if owner is arena})

    def check(self, references: Iterable[tuple[Arena, int]]) -> None:
        """Assert that the books balance, given every reference that page tables hold."""
        expected = Counter(references)
        for arena in self._all:
            slots = range(len(arena.references))
            assert arena.references == [expected.pop((arena, slot), 0) for slot in slots], "a reference is miscounted"
            held = [slot for slot in slots if arena.references[slot]]
            assert sorted([*held, *arena.idle, *arena.free_slots()]) == list(slots), "a slot is lost or listed twice"
            assert arena.names.keys() - held == arena.idle.keys(), "exactly the named pages may be idle"
            assert len(slots) <= arena.capacity, "an arena has overflowed"
        assert not expected, "a table refers to a slot that was never taken"
        assert self._named == {name: (arena, slot) for arena in self._all for slot, name in arena.names.items()}
        assert self.limit is None or self.resident_bytes <= self.limit, "the limit is exceeded"

    def _make_room(self, arena: Arena, allowed: int) -> None:
        """Evict and trim until `arena` has a free slot, and everything else fits in `allowed` bytes."""
        if not self.has_room(Demand({arena: 1})):
            raise ContextLengthError(f"the cache's {self.limit:,} bytes are all in use")
        if arena.used == arena.capacity:
            self._evict(arena)
        while self.used_bytes > allowed:
            self._evict(min((a for a in self._all if a.idle), key=lambda a: next(iter(a.idle.values()))))
        while not arena.warm and self.resident_bytes > allowed:
            max(self._all, key=lambda a: a.warm * a.slot_bytes).trim()

    def _evict(self, arena: Arena) -> None:
        slot = next(iter(arena.idle))
        name = arena.names[slot]
        if self.on_evict is not None:
            self.on_evict(name)
        del self._named[name], arena.names[slot], arena.idle[slot]
        arena.free(slot)

    def _describe(self) -> list[Pages]:
        pairs = zip(self.groups, self.arenas, strict=True)
        return [Pages(group.layout(self.format), opened.slots, packed.slots) for group, (opened, packed) in pairs]


def _capacities(
    groups: Sequence[CacheGroup], format: KvFormat, device: torch.device, limit: int | None, open_slots: int
) -> list[tuple[int, int]]:
    """How many open and packed slots each group has addresses for."""
    sizes = [group.slot_bytes(format) for group in groups]
    if device.type == "cpu":
        room = _FIRST_RESERVATION if limit is None else limit
        return [(room // opened, room // packed) for opened, packed in sizes]
    return [(0, 0)] * len(groups) if limit is None else divide(groups, format, limit, open_slots)


def divide(groups: Sequence[CacheGroup], format: KvFormat, limit: int, open_slots: int) -> list[tuple[int, int]]:
    """Fixed counts of open and packed slots for each group, which together fit in `limit` bytes."""
    sizes = [group.slot_bytes(format) for group in groups]
    opened = 0
    if format.packs:
        affordable = limit // sum(size[OPEN] for size in sizes)
        opened = min(open_slots, max(affordable // 4, 1 + format.keeps_first_page), affordable)
    # Beside full layers, windowed ones hold few of a long sequence's pages.
    shares = [4 if group.window is None else 1 for group in groups]
    room = limit - opened * sum(size[OPEN] for size in sizes)
    scale = room / sum(share * size[PACKED] for share, size in zip(shares, sizes, strict=True))
    full = [math.floor(scale * share) for share in shares]
    return [(opened, count) if format.packs else (count, 0) for count in full]
