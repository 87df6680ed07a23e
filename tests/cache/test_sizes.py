import resource
import sys
from contextlib import contextmanager

import psutil
import pytest

from kvfold.cache.sizes import available_memory, parse_size
from kvfold.cache.table import PageTable
from kvfold.errors import KvfoldError
from kvfold.formats.catalog import PAGE
from tests.cache.pages import FULL, WINDOWED, assert_holds, forward, new_pool


@pytest.mark.parametrize(
    ("size", "count"),
    [(123, 123), (2e9, 2 * 10**9), ("123", 123), ("2GB", 2 * 10**9), (" 1.5 GiB", 3 << 29), ("64k", 64000), ("9b", 9)],
)
def test_sizes(size, count):
    assert parse_size(size, "kv_memory") == count


@pytest.mark.parametrize(
    "size", [0, -1, 0.8, True, float("nan"), float("inf"), "", "0GB", "-1GB", "2 gigs", "1,5G", []]
)
def test_anything_else_is_refused_by_name(size):
    with pytest.raises(KvfoldError, match="kv_memory must be"):
        parse_size(size, "kv_memory")


V1, V2 = "5:cpu:/other\n4:memory:/jobs/ours\n0::/", "0::/jobs/ours"


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"memory.max": 12000}, 11000),
        (V2, {"jobs/ours/memory.max": 12000}, 11000),
        (V2, {"jobs/ours/memory.max": "max", "jobs/ours/memory.high": 12000}, 11000),
        (V2, {"jobs/ours/memory.max": 12000, "jobs/memory.max": 5000}, 4000),
        (V2, {"jobs/ours/memory.max": 500}, 0),
        (V2, {"jobs/ours/memory.max": "max", "jobs/theirs/memory.max": 5000}, None),
        (V1, {"memory/memory.limit_in_bytes": 12000}, 11000),
        (V1, {"memory/jobs/ours/memory.limit_in_bytes": 12000}, 11000),
        (V1, {"memory/jobs/ours/memory.limit_in_bytes": 2**63 - 4096, "memory/jobs/memory.limit_in_bytes": 5000}, 4000),
        (V1, {"memory/other/memory.limit_in_bytes": 5000}, None),
    ],
)
def test_the_tightest_control_group_limits_the_available_memory(tmp_path, membership, limits, expected):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    used = "rss 10\ntotal_rss 1000\ntotal_rss_huge 7\n" if membership == V1 else "anon 1000\nfile 9000\nanon_thp 7\n"
    for name, limit in limits.items():
        path = tmp_path / "sys/fs/cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
        path.with_name("memory.stat").write_text(used)
    available = available_memory(tmp_path)
    assert available > 10**6 if expected is None else available == expected


@contextmanager
def ulimit(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("kind", "field"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
@pytest.mark.parametrize("capped", [True, False])
def test_the_default_cache_fits_under_ulimit(kind, field, capped):
    room, tokens = 2 * 10**9, [1] * 3 * PAGE
    with ulimit(kind, getattr(psutil.Process().memory_info(), field) + room):
        available = available_memory()
        table = PageTable(new_pool((FULL, WINDOWED), "int8", limit=available // 2 if capped else None))
    assert 0 < available < 1.1 * room
    forward([table], [tokens])
    assert_holds(table, tokens)
