"""Attention and page tables. The kernels' own arithmetic is tested in `tests/kernels`."""

import mmap
import re
import sys
from pathlib import Path

import pytest
import torch

from kvfold import KvfoldError, ops
from kvfold.kernels import get_backend
from tests.kernels.rig import assert_close, attention_error, every_kv_format
from tests.ops.batches import ROUNDING, Batch, either_form, every_dtype, mixed, scattered

SCALE = 20**-0.5


@every_kv_format
@either_form
def test_a_ragged_batch(kv, form):
    batch = mixed()
    pool, queries, tolerance = batch.pool(kv, 24), torch.randn(76, 6, 20), attention_error(get_backend(), kv)
    out, lse = ops.attention(queries, pool, batch.table(form), return_lse=True)
    expected, expected_lse = batch.attention(queries, *pool.gather(batch.table()), SCALE)
    assert_close(out, expected, tolerance)
    torch.testing.assert_close(lse.double(), expected_lse, atol=tolerance, rtol=0)


@every_dtype
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("mask_shape", [(76, 4, 160), (1, 4, 150), (76, 1, 150)])
@pytest.mark.parametrize("additive", [False, True])
def test_every_option_in_any_dtype_and_layout(dtype, causal, mask_shape, additive):
    batch = mixed()
    pool, queries = batch.pool(), torch.randn(76, 4, 20).to(dtype)
    slopes, sinks, mask = (torch.rand(4) / 20).to(dtype), torch.randn(4).to(dtype), torch.randn(mask_shape).to(dtype)
    mask, options = mask if additive else mask > -1, {"causal": causal, "window": 90, "softcap": 3}
    tensors = {"alibi_slopes": scattered(slopes), "sinks": scattered(sinks), "mask": scattered(mask)}
    out = ops.attention(scattered(queries), pool, batch.table(), scale=0.3, **options, **tensors)
    stored = pool.gather(batch.table())
    assert out.dtype == dtype
    assert_close(
        out, batch.attention(queries, *stored, 0.3, mask, slopes=slopes, sinks=sinks, **options)[0], ROUNDING[dtype]
    )


def test_default_query_starts():
    batch = Batch((70, 1), (9, 1))
    pool, queries = batch.pool(), torch.randn(2, 2, 20)
    plain = ops.PaddedTable([batch.pages[0], batch.pages[1] * 2], [70, 9])
    assert torch.equal(ops.attention(queries, pool, plain), ops.attention(queries, pool, batch.table()))
    alone, explicit = (ops.PaddedTable(batch.pages[:1], [70], query_starts=starts) for starts in (None, [0, 2]))
    assert torch.equal(ops.attention(queries, pool, alone), ops.attention(queries, pool, explicit))


def test_a_table_is_read_afresh_by_each_call():
    batch, lengths, queries = Batch((70, 1)), torch.tensor([70]), torch.randn(1, 2, 20)
    pool, table = batch.pool(), ops.PaddedTable(torch.tensor(batch.pages), lengths)
    ops.attention(queries, pool, table)
    lengths -= 69
    assert_close(ops.attention(queries, pool, table), pool.gather(table)[1])


def test_padding_rows_and_empty_steps():
    batch = Batch((70, 1), (0, 2))
    pool = batch.pool()
    out, lse = ops.attention(torch.randn(3, 2, 20), pool, batch.table(), return_lse=True)
    assert out[0].any()
    assert not out[1:].any()
    assert (lse[1:] == -torch.inf).all()
    assert batch.table().slots(3).tolist() == [batch.slots[-1], -1, -1]
    assert ops.attention(torch.zeros(0, 2, 20), pool, ops.RaggedTable([0], [], [])).shape == (0, 2, 20)
    assert not ops.attention(torch.ones(1, 2, 20), pool, ops.RaggedTable([0, 0], [], [0])).any()


def test_pages_behind_the_window_may_be_freed():
    batch, queries = Batch((192, 1)), torch.randn(1, 2, 20)
    pool = batch.pool()
    expected = ops.attention(queries, pool, batch.table(), window=64)
    pool.free(batch.pages[0][:2])
    batch.pages[0][0] = -1
    assert torch.equal(ops.attention(queries, pool, batch.table(), window=64), expected)
    with pytest.raises(KvfoldError, match="only its first 0 have been appended"):
        ops.attention(queries, pool, batch.table(), window=65)


@either_form
def test_slots_are_those_of_each_sequences_last_tokens(form):
    batch = mixed()
    expected = [*batch.slots[149:150], *batch.slots[208:278], *batch.slots[308:]]
    assert batch.table(form).slots(76).tolist() == expected


def test_a_shared_prefix_and_a_suffix_merge_into_the_whole():
    batch, queries, sinks = Batch((150, 9)), torch.randn(9, 4, 20), torch.randn(4)
    pool, (pages,) = batch.pool(), batch.pages
    prefix = ops.attention(queries, pool, ops.PaddedTable([pages[:2]], [128]), causal=False, return_lse=True)
    suffix = ops.attention(queries, pool, ops.PaddedTable([pages[2:]], [22]), sinks=sinks, return_lse=True)
    whole = ops.attention(queries, pool, batch.table(), sinks=sinks, return_lse=True)
    torch.testing.assert_close(ops.merge(*prefix, *suffix), whole)


@every_dtype
def test_merging_with_nothing_and_with_huge_scores(dtype):
    a, b = torch.randn(2, 4, 8).to(dtype)
    b[0], a[1], a[2], b[2] = torch.nan, 0, 0, 0
    lse_a, lse_b = torch.tensor([[1, -torch.inf, -torch.inf, 1e8], [-torch.inf, 2, -torch.inf, 1e8]])
    out, lse = ops.merge(a, lse_a, b, lse_b)
    torch.testing.assert_close(out, torch.stack((a[0], b[1], a[2], (a[3] + b[3]) / 2)))
    assert lse.tolist() == [1, 2, -torch.inf, 1e8]
    with pytest.raises(KvfoldError, match=r"lse_b must have shape \[4\]"):
        ops.merge(a, lse_a, b, lse_b[:, None])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": torch.zeros(2, 4, 16)}, r"queries must have shape \[tokens, heads, 20\]"),
        ({"queries": torch.zeros(2, 3, 20)}, "queries has 3 heads"),
        ({"queries": torch.zeros(2, 4, 20).int()}, "queries must be float32"),
        ({"queries": torch.zeros(3, 4, 20)}, "needs query_starts to divide 3 rows among 2 sequences"),
        ({"pool": ops.LatentPool(1, 16, 16)}, "pool must be a PagePool, not LatentPool"),
        ({"scale": float("nan")}, "scale must be a finite number"),
        ({"scale": 1e39}, "scale must be a finite number in float32"),
        ({"softcap": 0}, "softcap must be a finite number above 0"),
        ({"window": 0}, "window must be"),
        ({"window": 2**31}, "window must be"),
        ({"alibi_slopes": torch.zeros(2)}, r"alibi_slopes must have shape \[4\]"),
        ({"sinks": [0.0] * 4}, "sinks must be a Tensor"),
        ({"mask": torch.zeros(2, 4, 69)}, "mask covers 69 keys, but the longest sequence has 70"),
        ({"mask": torch.zeros(2, 2, 70)}, "mask must have shape"),
        ({"mask": torch.zeros(2, 70)}, "mask must have shape"),
        ({"mask": torch.zeros(2, 4, 70).long()}, "mask must be bool"),
        ({"table": lambda: ops.PaddedTable([[0, 3], [2, 0]], [70, 5])}, "block_tables gives sequence 0 page 3"),
        ({"table": lambda: ops.PaddedTable([[0, 1], [-1, 0]], [70, 5])}, "block_tables gives sequence 1 page -1"),
        ({"table": lambda: ops.PaddedTable([[0, 1], [2**32 + 2, 0]], [70, 5])}, "sequence 1 page 4294967298"),
        ({"table": lambda: ops.PaddedTable([[0, 1], [2, 0]], [70, 6])}, "6 tokens in page 2, but only its first 5"),
        ({"table": lambda: ops.PaddedTable([[0, 1], [2, 0]], [129, 5])}, r"lengths\[0\] is 129"),
        ({"table": lambda: ops.PaddedTable([[0, 1], [2, 0]], [70, -1])}, r"lengths\[1\] is -1"),
        ({"table": lambda: ops.PaddedTable([[0, 1], [2, 0]], [70])}, r"lengths must have shape \[2\]"),
        ({"table": lambda: ops.PaddedTable([[0, 1], [2]], [70, 5])}, "block_tables must be a tensor or list"),
        ({"table": lambda: ops.PaddedTable([0, 1], [70, 5])}, "block_tables must have shape"),
        ({"table": lambda: ops.PaddedTable([[0]], [1])}, "lengths must count this step's tokens"),
        ({"table": lambda: ops.PaddedTable([[0]], [5], query_starts=[0, 1])}, "query_starts must run from 0 to the 2"),
        ({"table": lambda: ops.PaddedTable([[0]], [5], query_starts=[0])}, r"query_starts must have shape \[2\]"),
        (
            {"table": lambda: ops.PaddedTable([[0], [2]], [5, 5], query_starts=[0, 3, 2])},
            "query_starts must never fall",
        ),
        ({"table": lambda: ops.RaggedTable([0, 2, 4], [0, 1, 2], [6, 5])}, r"indptr\[2\] is 4"),
        ({"table": lambda: ops.RaggedTable([0, 3, 2], [0, 1, 2], [6, 5])}, "indptr must never fall"),
        ({"table": lambda: ops.RaggedTable([0, 3], [0, 1, 2], [6, 5])}, r"indptr must have shape \[3\]"),
        ({"table": lambda: ops.RaggedTable([0, 2, 3], [0, 1, 7], [6, 5])}, "indices gives sequence 1 page 7"),
        ({"table": lambda: ops.RaggedTable([0, 2, 3], [0, 1, 2], [0, 5])}, r"last_page_len\[0\] is 0"),
        ({"table": lambda: ops.RaggedTable([0, 2, 3], [0, 1, 2], [6, 65])}, r"last_page_len\[1\] is 65"),
    ],
)
def test_bad_arguments_are_named(change, message):
    pool = ops.PagePool(3, 2, 20)
    pool.append(torch.ones(75, 2, 20), torch.ones(75, 2, 20), [*range(70), *range(128, 133)])
    good = {"queries": torch.zeros(2, 4, 20), "pool": pool, "table": lambda: ops.PaddedTable([[0, 1], [2, 0]], [70, 5])}
    arguments = good | change
    with pytest.raises(KvfoldError, match=message):
        ops.attention(**arguments | {"table": arguments["table"]()})


def peak_rise(call):
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = peak()
    call()
    return peak() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_alibi_needs_no_memory_that_grows_with_the_context():
    pool, keys, queries = ops.PagePool(1, 40, 16), torch.randn(64, 40, 16), torch.randn(16, 40, 16)
    pool.append(keys, keys, range(64))
    pool.seal([0])

    def attend(pages):
        ops.attention(queries, pool, ops.PaddedTable([[0] * pages], [64 * pages]), alibi_slopes=ops.alibi_slopes(40))

    attend(16)
    assert peak_rise(lambda: attend(256)) < 10e6  # a dense bias would take 42 MB
    assert peak_rise(lambda: torch.frombuffer(mmap.mmap(-1, 42 * 10**6), dtype=torch.uint8).fill_(1)) > 30e6
