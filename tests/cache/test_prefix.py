import pytest

from kvfold.cache.pool import PACKED
from kvfold.cache.prefix import CachedSequence
from kvfold.cache.table import PageTable
from kvfold.formats.catalog import PAGE
from tests.cache.pages import FULL, WINDOWED, assert_holds, forward, new_pool

TOKENS = [position % 7 % 4 for position in range(6 * PAGE)]


def sequence(pool, tokens=TOKENS, salt=""):
    return CachedSequence(PageTable(pool), tokens, salt)


def computed(pool, tokens=TOKENS, salt=""):
    cached = sequence(pool, tokens, salt)
    forward([cached.table], [tokens])
    cached.commit(len(tokens))
    return cached


def evict(pool, arena, count):
    """Take slots until that many named pages have gone."""
    evicted, slots = [], []
    pool.on_evict = evicted.append
    while len(evicted) < count:
        slots.append(pool.take(arena))
    for slot in slots:
        pool.release(arena, slot)


@pytest.mark.parametrize(("changed", "pages"), [(0, 0), (63, 0), (64, 1), (200, 3)])
def test_a_page_is_found_only_if_every_token_up_to_its_end_agrees(changed, pages):
    pool = new_pool()
    computed(pool).table.release()
    other = sequence(pool, [*TOKENS[:changed], 9, *TOKENS[changed + 1 :]])
    assert other.match(6) == pages
    other.restore(pages)
    assert_holds(other.table, TOKENS[: pages * PAGE])


def test_salts_keep_sequences_apart():
    pool = new_pool()
    computed(pool, salt="a")
    computed(pool, salt=None)
    assert [sequence(pool, salt=salt).match(6) for salt in ("a", "b", "", "\ud800", None)] == [6, 0, 0, 0, 0]


def test_a_page_computed_twice_is_kept_once():
    pool = new_pool()
    first, size = computed(pool), pool.used_bytes
    second = computed(pool)
    assert pool.used_bytes == size
    assert sorted(first.table.references(), key=lambda r: r[1]) == sorted(second.table.references(), key=lambda r: r[1])


def test_a_prefix_is_evicted_from_its_end():
    pool = new_pool(limit=100_000)
    computed(pool).table.release()
    evict(pool, pool.arenas[0][PACKED], 2)
    assert sequence(pool).match(6) == 4


@pytest.mark.parametrize("groups", [(WINDOWED,), (FULL, WINDOWED)])
def test_a_window_needs_only_its_own_pages_and_the_others_are_evicted_first(groups):
    pool = new_pool(groups, limit=300_000)
    computed(pool).table.release()
    assert sequence(pool).match(3) == 3
    evict(pool, pool.arenas[-1][PACKED], 4)
    assert [sequence(pool).match(limit) for limit in (3, 5, 6)] == [0, 0, 6]
    again = sequence(pool)
    again.restore(6)
    assert_holds(again.table, TOKENS)
