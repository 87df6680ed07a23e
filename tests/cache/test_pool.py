import sys

import psutil
import pytest
import torch

from kvfold.cache import pool as pool_module
from kvfold.cache.group import PageGroup
from kvfold.cache.pool import OPEN, PACKED, CachePool, Demand, divide
from kvfold.cache.table import PageTable
from kvfold.errors import ContextLengthError
from kvfold.formats.catalog import KV_FORMATS, kv_format
from tests.cache.pages import FULL, STATE, WINDOWED, assert_holds, forward, new_pool

LARGE = PageGroup(layers=30, kv_heads=3, key_dim=64, value_dim=64)
PACKED_BYTES = FULL.slot_bytes(kv_format("int8"))[PACKED]


def resident(pool):
    """What the system says that the pool's mappings take."""
    spans = [(a.slots.data_ptr(), a.slots.data_ptr() + a.slots.nbytes) for pair in pool.arenas for a in pair]
    total = 0
    for region in psutil.Process().memory_maps(grouped=False):
        start, end = (int(address, 16) for address in region.addr.split("-"))
        total += region.rss * any(start < last and first < end for first, last in spans)
    return total


def test_slots_are_contiguous_and_ascend_whatever_order_they_were_freed_in():
    pool = new_pool([LARGE])
    arena = pool.arenas[0][PACKED]
    assert [pool.take(arena) for _ in range(6)] == list(range(6))
    for slot in (4, 1, 3):
        pool.release(arena, slot)
    assert [pool.take(arena) for _ in range(4)] == [1, 3, 4, 6]
    assert pool.pages[0].packed[3].is_contiguous()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_memory_is_taken_on_demand_and_freed_slots_do_not_outgrow_the_limit():
    limit, huge_pages = 48 << 20, 8 << 20
    pool = new_pool([LARGE], limit=limit)
    before = resident(pool)  # of any neighbour that the system lists as one region with them
    for form in (OPEN, PACKED, OPEN):
        arena, slots = pool.arenas[0][form], []
        while pool.has_room(Demand({arena: 1})):
            slots.append(pool.take(arena))
            arena.slots[slots[-1]] = 1
            if len(slots) % 8 == 1:
                assert resident(pool) - before <= pool.resident_bytes + huge_pages <= limit + huge_pages
        assert resident(pool) >= limit - arena.slot_bytes
        assert all(arena.slots[slot].numpy().all() for slot in slots), "a neighbour's memory was given back"
        for slot in slots:
            pool.release(arena, slot)
    pool.check([])


def test_named_pages_are_evicted_least_recently_used_first():
    pool, evicted = new_pool(limit=4 * PACKED_BYTES), []
    pool.on_evict, arena = evicted.append, pool.arenas[0][PACKED]
    slots = {name: pool.take(arena) for name in (b"a", b"b", b"c", b"d")}
    for name, slot in slots.items():
        pool.name(arena, slot, name)
        pool.release(arena, slot, evict_first=name == b"d")
    pool.share(arena, pool.find(b"a"))
    pool.release(arena, slots[b"a"])
    assert (pool.used_bytes, pool.held_bytes) == (4 * PACKED_BYTES, 0)
    for _ in range(4):
        pool.take(arena)
    assert evicted == [b"d", b"b", b"c", b"a"]
    assert pool.find(b"a") is None
    with pytest.raises(ContextLengthError, match="all in use"):
        pool.take(arena)


def test_a_pool_with_no_limit_grows_and_keeps_its_pages(monkeypatch):
    monkeypatch.setattr(pool_module, "_FIRST_RESERVATION", 0)
    table, tokens = PageTable(new_pool([FULL, WINDOWED])), []
    for step in range(8):
        tokens += [step % 4] * 100
        forward([table], [tokens[-100:]])
        table.settle()
    assert_holds(table, tokens)


@pytest.mark.parametrize("kv", KV_FORMATS)
@pytest.mark.parametrize("limit", [50_000, 1_000_000, 10**9])
def test_off_the_host_the_limit_is_divided_once(kv, limit):
    groups, format = (FULL, WINDOWED), kv_format(kv)
    pool = CachePool(groups, format, torch.device("meta"), limit=limit, open_slots=8)
    pages = list(pool.pages.values())
    allocated = sum(each.open.nbytes + each.packed.nbytes for each in pages)
    assert limit - sum(group.slot_bytes(format)[PACKED] for group in groups) <= allocated <= limit
    assert [(len(each.open), len(each.packed)) for each in pages] == divide(groups, format, limit, 8)
    arena = pool.arenas[0][OPEN]
    for turn in range(min(arena.capacity, 20) + 2):  # past its capacity, an arena evicts pages of its own
        slot = pool.take(arena)
        pool.name(arena, slot, bytes([turn]))
        pool.release(arena, slot)
    assert not pool.has_room(Demand({arena: arena.capacity + 1}))
    assert list(pool.pages.values()) == pages
    pool.check([])


@pytest.mark.parametrize(("states", "counts"), [(0.9, (0, 0)), (2, (1, 0)), (4.5, (1, 1)), (100, (8, 25))])
def test_off_the_host_states_get_their_share_of_the_limit(states, counts):
    limit = int(states * STATE.peak_bytes(kv_format("int8"), 1))
    pool = CachePool((STATE, FULL), kv_format("int8"), torch.device("meta"), limit=limit, open_slots=8, held_inputs=12)
    assert (len(pool.states[0].live), len(pool.states[0].snapshots)) == counts
    assert limit - PACKED_BYTES <= sum(arena.slots.nbytes for pair in pool.arenas for arena in pair) <= limit


def test_the_integrity_check_finds_a_leak():
    table = PageTable(new_pool())
    table.extend(10)
    table.pool.check(table.references())
    with pytest.raises(AssertionError, match="miscounted"):
        table.pool.check([])
