"""The page pool: every slot of a cache, under one limit in bytes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from kvfold.cache.arena import Arena
from kvfold.cache.group import Group, PageGroup, StateGroup
from kvfold.cache.sizes import address_space
from kvfold.errors import ContextLengthError
from kvfold.formats.catalog import KvFormat
from kvfold.kernels.batch import Pages, States

OPEN, PACKED = 0, 1  # the forms of a page
LIVE, SNAPSHOT = 0, 1  # the forms of a recurrent state
Demand = Counter[Arena]  # slots wanted of each arena

_FIRST_RESERVATION = 4 << 30  # address space for an arena with no limit; outgrowing it costs a copy


class CachePool:
    """Hands out reference-counted slots. Not thread-safe.

    A full page or a snapshot can be given a *name*. It then outlives its last reference, until its room is needed: the
    one that was let go longest ago is evicted first. A live state has room for the inputs of `held_inputs` tokens.

    `limit` caps the bytes of all arenas together. On the host they share it freely, and free slots give their memory
    back before another arena takes more. A GPU commits memory when it is allocated, so there the limit is divided
    once, aiming at `open_slots` f16 slots a group, and no address ever changes. It is divided on the host too when
    addresses are scarce, as under `ulimit -v`. With no limit, arenas grow as needed.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        format: KvFormat,
        device: torch.device,
        *,
        limit: int | None = None,
        open_slots: int = 64,
        held_inputs: int = 0,
    ) -> None:
        self.groups, self.format, self.limit = tuple(groups), format, limit
        self.on_evict: Callable[[bytes], None] | None = None  # told a page's name while its bytes are still there
        self.arenas: list[tuple[Arena, Arena]] = []  # [group][form]
        for group, counts in zip(
            groups, _capacities(groups, format, device, limit, open_slots, held_inputs), strict=True
        ):
            shapes = _slot_shapes(group, format, held_inputs)
            self.arenas.append((Arena(shapes[0], counts[0], device), Arena(shapes[1], counts[1], device)))
        self.pages: dict[int, Pages] = {}  # by group, as are `states`: what kernels are given
        self.states: dict[int, States] = {}
        self._describe()
        self._all = [arena for pair in self.arenas for arena in pair]
        self._named: dict[bytes, tuple[Arena, int]] = {}
        self.marked: set[bytes] = set()  # the names of snapshots at which prompts have been seen to branch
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
            self._describe()
        return arena.take()

    def share(self, arena: Arena, slot: int) -> None:
        arena.references[slot] += 1
        arena.idle.pop(slot, None)
        arena.unlikely.pop(slot, None)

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

    def touch(self, name: bytes, *, evict_first: bool = False) -> None:
        """Move a named slot to the end of the order of eviction, or to its start."""
        if (place := self._named.get(name)) is not None:
            self.share(*place)
            self.release(*place, evict_first=evict_first)

    def ration(self, name: bytes) -> None:
        """Touch a slot that is unlikely to be used. Beyond a quarter of the room, the oldest such are evicted first.

        Otherwise one long sequence's resume points could push out the ends of all the other chats.
        """
        self.touch(name)
        if self.limit is not None and (place := self._named.get(name)) is not None:
            arena, slot = place
            if slot in arena.idle:
                arena.unlikely[slot] = None
            if len(arena.unlikely) > min(arena.capacity, self.limit // arena.slot_bytes) // 4:
                self.touch(arena.names[next(iter(arena.unlikely))], evict_first=True)

    def discard(self, name: bytes) -> None:
        """Free the idle slot of that name, if there is one."""
        if (place := self._named.pop(name, None)) is not None:
            arena, slot = place
            del arena.names[slot], arena.idle[slot]
            arena.unlikely.pop(slot, None)
            self.marked.discard(name)
            arena.free(slot)

    def set_limit(self, limit: int) -> None:
        """On the host: any limit from what is held up to the one that the pool was made with."""
        self.limit = limit
        self._evict_down_to(limit)
        self._trim_down_to(limit)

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
            assert arena.unlikely.keys() <= arena.idle.keys(), "only idle slots are rationed"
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
        self._evict_down_to(allowed)
        if not arena.warm:
            self._trim_down_to(allowed)

    def _evict_down_to(self, allowed: int) -> None:
        while self.used_bytes > allowed:
            self._evict(min((a for a in self._all if a.idle), key=lambda a: next(iter(a.idle.values()))))

    def _trim_down_to(self, allowed: int) -> None:
        while self.resident_bytes > allowed:
            max(self._all, key=lambda a: a.warm * a.slot_bytes).trim()

    def _evict(self, arena: Arena) -> None:
        name = arena.names[next(iter(arena.idle))]
        if self.on_evict is not None:
            self.on_evict(name)
        self.discard(name)

    def _describe(self) -> None:
        for index, (group, arenas) in enumerate(zip(self.groups, self.arenas, strict=True)):
            if isinstance(group, StateGroup):
                self.states[index] = States(*(arena.slots.view(torch.float32) for arena in arenas))
            else:
                self.pages[index] = Pages(group.layout(self.format), arenas[OPEN].slots, arenas[PACKED].slots)


def _slot_shapes(group: Group, format: KvFormat, held_inputs: int) -> list[tuple[int, ...]]:
    """[form], with a last axis of bytes."""
    if isinstance(group, StateGroup):
        return [(group.layers, group.layer_bytes(inputs)) for inputs in (held_inputs, 0)]
    layout = group.layout(format)
    return [(group.layers, group.kv_heads, size) for size in (layout.open_bytes, layout.packed_bytes)]


def _capacities(
    groups: Sequence[Group], format: KvFormat, device: torch.device, limit: int | None, open_slots: int, inputs: int
) -> list[tuple[int, int]]:
    """How many slots of each form each group has addresses for."""
    room, counts = _FIRST_RESERVATION if limit is None else limit, []
    # To share the room, both forms of every group need addresses for all of it. The process needs some of its own.
    if device.type != "cpu" or 2 * len(groups) * room > address_space() // 2:
        return [(0, 0)] * len(groups) if limit is None else divide(groups, format, limit, open_slots, inputs)
    for group in groups:
        first, second = (room // math.prod(shape) for shape in _slot_shapes(group, format, inputs))
        counts.append((first, second if format.packs or isinstance(group, StateGroup) else 0))
    return counts


def divide(
    groups: Sequence[Group], format: KvFormat, limit: int, open_slots: int, held_inputs: int = 0
) -> list[tuple[int, int]]:
    """Fixed counts of each form's slots for each group, which together fit in `limit` bytes.

    Live states and snapshots get up to a quarter each, or one live state if that is more. Pages get the rest.
    """
    states = 0, 0
    if recurrent := [group for group in groups if isinstance(group, StateGroup)]:
        live, snapshot = (sum(each.layers * each.layer_bytes(n) for each in recurrent) for n in (held_inputs, 0))
        running = min(open_slots, max(1, limit // 4 // live), limit // live)
        states = running, min(limit // 4, (limit - running * live) // 2) // snapshot
        limit -= states[LIVE] * live + states[SNAPSHOT] * snapshot
    paged = [group for group in groups if isinstance(group, PageGroup)]
    pages = iter(_divide_pages(paged, format, limit, open_slots) if paged else ())
    return [states if isinstance(group, StateGroup) else next(pages) for group in groups]


def _divide_pages(groups: Sequence[PageGroup], format: KvFormat, limit: int, open_slots: int) -> list[tuple[int, int]]:
    sizes = [group.slot_bytes(format) for group in groups]
    opened = 0
    if format.packs:
        affordable = limit // sum(size[OPEN] for size in sizes)
        opened = min(open_slots, max(affordable // 4, format.open_pages), affordable)
    # Beside full layers, windowed ones hold few of a long sequence's pages.
    shares = [4 if group.window is None else 1 for group in groups]
    room = limit - opened * sum(size[OPEN] for size in sizes)
    scale = room / sum(share * size[PACKED] for share, size in zip(shares, sizes, strict=True))
    full = [math.floor(scale * share) for share in shares]
    return [(opened, count) if format.packs else (count, 0) for count in full]
