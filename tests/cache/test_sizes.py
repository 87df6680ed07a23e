import pytest

from kvfold.cache.sizes import available_memory, parse_size
from kvfold.errors import KvfoldError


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


def test_a_container_limits_the_available_memory(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 9000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert available_memory(tmp_path) > 10**6
    (tmp_path / "memory.max").write_text("12000\n")
    assert available_memory(tmp_path) == 11000
