"""Kernel error: attention against dense float64 attention over the numbers that the pages stand for."""

import pytest
import torch

from kvfold.formats.catalog import PAGE
from tests.kernels.paging import Shape, Step, check
from tests.kernels.rig import assert_close, attention_error, dense_and_strided, every_kv_format, heavy

MIXED = (150, 1), (140, 20), (5, 5)  # decode, a chunk that crosses a page, and a short prompt
three_kv_formats = pytest.mark.parametrize("kv", ["f16", "int8", "int4"])


@every_kv_format
@pytest.mark.parametrize("sizes", [(64, 1), (65, 1), (131, 5), heavy((150, 150))])
def test_one_sequence(rig, kv, sizes):
    check(Step.random(rig, Shape(kv), sizes))


@every_kv_format
@dense_and_strided
def test_ragged_batch(rig, kv):
    check(Step.random(rig, Shape(kv), (129, 1), (0, 0), (70, 0), (192, 3), (1, 1), (150, 30), (63, 2)))


@every_kv_format
@pytest.mark.parametrize(
    ("dim", "group"),
    [(17, 3), heavy(64, 1), (80, 5), heavy(96, 6), heavy(100, 7), heavy(128, 16), heavy(256, 1), heavy(512, 8)],
)
def test_head_sizes_and_groups(rig, kv, dim, group):
    check(Step.random(rig, Shape(kv, 2, group, dim, dim), *MIXED))


@three_kv_formats
@pytest.mark.parametrize(("key_dim", "value_dim"), [(48, 16), (8, 40), heavy(192, 128)])
def test_keys_and_values_of_different_sizes(rig, kv, key_dim, value_dim):
    check(Step.random(rig, Shape(kv, 1, 3, key_dim, value_dim), *MIXED))


@every_kv_format
@pytest.mark.parametrize(("heads", "rope", "rank"), [(3, 6, 21), heavy(5, 16, 100), heavy(16, 64, 512)])
@pytest.mark.parametrize("rig", ["strided"], indirect=True)
def test_latent_attention(rig, kv, heads, rope, rank):
    check(Step.random(rig, Shape(kv, 1, heads, rope, rank, latent=True), *MIXED))


@pytest.mark.heavy
@every_kv_format
@pytest.mark.parametrize("latent", [False, True], ids=["plain", "latent"])
def test_long_contexts(rig, kv, latent):
    check(Step.random(rig, Shape(kv, 1, 3, latent=latent), (2200, 1), (512, 1), (513, 1), (1030, 12), (1600, 70)))


@pytest.mark.heavy
@three_kv_formats
@pytest.mark.parametrize("window", [None, 600])
def test_long_context_with_every_option(rig, kv, window):
    step = Step.random(rig, Shape(kv), (1700, 1), (1540, 9))
    mask = torch.rand(10, 4, 1700) < 0.7
    mask[:, :, 1024:1536] = False
    check(step, window=window, softcap=4.0, slopes=torch.rand(4) / 300, sinks=torch.randn(4) + 5, mask=mask)


@every_kv_format
@pytest.mark.parametrize("latent", [False, True], ids=["plain", "latent"])
def test_each_token_can_be_retrieved_exactly(rig, kv, latent):
    """One visible key has a weight of exactly 1, so even 8-bit arithmetic must give back its value."""
    step = Step.random(rig, Shape(kv, 1, 16, latent=latent), (136, 8))
    queries, mask = step.shape.queries(8), torch.eye(128, 136, dtype=torch.bool).view(8, 16, 136)
    assert_close(step.actual(queries, mask=mask)[0], step.expected(queries, mask=mask)[0], 1.5e-3)


@every_kv_format
def test_each_key_channel_scores_exactly(rig, kv):
    """A query with one channel loses nothing in 8 bits, so even a shift of half a code shows in the log-sum-exp."""
    step = Step.random(rig, Shape(kv, 1, 16), (194, 2))
    queries = 12 * torch.eye(32).view(2, 16, 32)
    atol = min(1e-3, 10 * attention_error(rig.backend, kv)) * (4 if rig.backend.name == "triton" else 1)
    torch.testing.assert_close(step.actual(queries)[1].double(), step.expected(queries)[1], atol=atol, rtol=0)


@pytest.mark.parametrize("kv", ["int4", "fp8_e5m2"])
@pytest.mark.parametrize("causal", [True, False])
def test_position_chooses_between_the_forms_of_a_page(rig, kv, causal):
    check(Step.random(rig, Shape(kv), (192, 70), (128, 1), keep_open=True), causal=causal)


@three_kv_formats
@pytest.mark.parametrize("window", [1, 8, 64, 65, 100, 10**6])
def test_window(rig, kv, window):
    check(Step.random(rig, Shape(kv), (200, 1), (140, 20), (9, 9)), window=window)


@three_kv_formats
@pytest.mark.parametrize(("length", "count"), [(200, 1), (200, 9), heavy(1100, 13)])
def test_pages_that_slid_out_of_the_window_may_be_gone(rig, kv, length, count):
    step = Step.random(rig, Shape(kv), (length, count))
    gone = (length - count - 63) // PAGE
    step.batch.open_table[0, :gone] = step.batch.packed_table[0, :gone] = -1
    check(step, window=64)


@three_kv_formats
@pytest.mark.parametrize("window", [None, 30])
def test_non_causal(rig, kv, window):
    check(Step.random(rig, Shape(kv), (150, 1), (128, 70), (3, 7)), causal=False, window=window)


@three_kv_formats
@pytest.mark.parametrize(("kv_heads", "group"), [(6, 1), (4, 3), heavy(40, 1)])
def test_alibi(rig, kv, kv_heads, group):
    heads = kv_heads * group
    slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    check(Step.random(rig, Shape(kv, kv_heads, group, 16, 16), (150, 1), (131, 6)), slopes=slopes)


@three_kv_formats
@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_softcap(rig, kv, softcap):
    check(Step.random(rig, Shape(kv), *MIXED), softcap=softcap)


@three_kv_formats
@pytest.mark.parametrize("window", [None, 17])
def test_sinks(rig, kv, window):
    check(Step.random(rig, Shape(kv), *MIXED), window=window, sinks=torch.tensor([4.0, -200.0, 0.0, 6.0]))


def test_a_sink_far_above_every_score(rig):
    step = Step.random(rig, Shape("int8"), (150, 2))
    out, lse = step.actual(step.shape.queries(2), sinks=torch.full((4,), 200.0))
    assert out.abs().max() < 1e-30
    torch.testing.assert_close(lse, torch.full((2, 4), 200.0))


@three_kv_formats
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", ["bool", "additive", "shared_by_heads", "shared_by_rows"])
def test_masks(rig, kv, causal, kind):
    visible = torch.rand(26, 4, 157) < 0.6
    masks = {
        "bool": visible,
        "additive": torch.randn(26, 4, 150).masked_fill(~visible[..., :150], -torch.inf),
        "shared_by_heads": visible[:, :1].expand(26, 4, 157),
        "shared_by_rows": torch.randn(1, 4, 150).expand(26, 4, 150),
    }
    check(Step.random(rig, Shape(kv), *MIXED), causal=causal, mask=masks[kind])


@three_kv_formats
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_that_hides_whole_pages(rig, kv, hidden):
    mask = torch.zeros(3, 4, 260)
    mask[..., :70] = mask[..., 128:192] = hidden
    check(Step.random(rig, Shape(kv), (260, 3)), mask=mask)


@three_kv_formats
@pytest.mark.parametrize("sinks", [None, torch.tensor([1.0, -2.0, 0.0, 3.0])], ids=["no_sinks", "sinks"])
def test_a_row_that_sees_no_key_gives_zeros(rig, kv, sinks):
    mask = torch.ones(9, 4, 140, dtype=torch.bool)
    mask[1] = False
    out, _ = check(Step.random(rig, Shape(kv), (140, 3), (0, 1), (3, 5)), mask=mask, sinks=sinks)
    assert not out[[1, 3, 4, 5]].any()


def test_log_sum_exp_is_optional(rig):
    step = Step.random(rig, Shape("int8"), *MIXED)
    queries = step.shape.queries(26)
    assert torch.equal(step.actual(queries, lse=None)[0], step.actual(queries)[0])


@every_kv_format
def test_products_beyond_f16(rig, kv):
    shape = Shape(kv)
    keys, values = shape.tokens(140)
    step = Step(rig, shape, [(keys * 5000, values * 5000)], [3])
    check(step, shape.queries(3) * 300, scale=32**-0.5 / 1.5e6)


@every_kv_format
def test_scores_in_the_thousands(rig, kv):
    shape = Shape(kv, 1, 1)
    keys, values = shape.tokens(200)
    keys = 100 * torch.nn.functional.normalize(keys, dim=-1)
    step, queries = Step(rig, shape, [(keys, values)], [4]), 10 * keys[[3, 100, 191, 195]]
    assert_close(step.actual(queries)[0], step.expected(queries)[0], 1.5e-3)


@every_kv_format
def test_constant_channels_and_zero_tokens(rig, kv):
    shape = Shape(kv)
    keys, values = shape.tokens(270)
    keys[:, :, 3], keys[:, :, 4], values[:, :, 5] = 2.5, 0, -1.5
    keys[70], values[70], values[71], keys[128:192], values[192:256] = 0, 0, 3, 0, 0
    queries = shape.queries(3)
    queries[1] = 0
    check(Step(rig, shape, [(keys, values)], [3]), queries)


@every_kv_format
def test_keys_with_huge_channels(rig, kv):
    shape = Shape(kv)
    (keys, values), queries = shape.tokens(200), shape.queries(10)
    keys[..., 11] *= 16
    queries[..., 11] /= 16
    keys[..., 15] += 200
    keys[..., 31] -= 120
    slack = 1 if attention_error(rig.backend, kv) > 0.01 else 8  # scores near 100 have fewer bits after the point
    check(Step(rig, shape, [(keys, values)], [10]), queries, slack)


@three_kv_formats
@pytest.mark.parametrize("window", [None, 40])
def test_queries_that_see_ahead(rig, kv, window):
    ahead = torch.tensor([0] * 5 + [*range(74, -1, -1)] + [0, 9, 0, 500], dtype=torch.int32)
    check(Step.random(rig, Shape(kv), (140, len(ahead))), ahead=ahead, window=window)
