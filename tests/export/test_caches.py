"""The static caches, eagerly and through `torch.export`."""

import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold import KvfoldError
from kvfold.export import KVCache, QuantizedCacheType, QuantizedKVCache

SYMMETRIC, ASYMMETRIC, SYMMETRIC_GROUPS, ASYMMETRIC_GROUPS = QuantizedCacheType
BATCH, LENGTH, HEADS, DIM = 2, 12, 3, 17
every_kind = pytest.mark.parametrize(
    "kind", [None, *QuantizedCacheType], ids=lambda kind: kind.name if kind else "float"
)
either_layout = pytest.mark.parametrize("transposed", [False, True])


def new_cache(kind, transposed=False, dynamic=True, dtype=torch.float32):
    cache = KVCache(BATCH, LENGTH, HEADS, DIM, transposed, dynamic, dtype)
    group_size = 5 if kind in (SYMMETRIC_GROUPS, ASYMMETRIC_GROUPS) else None
    return cache if kind is None else QuantizedKVCache.from_float(cache, kind, group_size=group_size)


def check_updates(update, kind, transposed, steps):
    """Each step is (input_pos, the positions it means). Every token is checked after every step, not only the new."""
    generator, expected = torch.Generator().manual_seed(0), torch.zeros(2, BATCH, LENGTH, HEADS, DIM)
    for input_pos, positions in steps:
        new = torch.rand(2, BATCH, len(positions), HEADS, DIM, generator=generator)
        expected[:, :, positions] = new
        out = torch.stack(update(torch.tensor(input_pos), *(new.transpose(2, 3) if transposed else new).contiguous()))
        errors = ((out.transpose(2, 3) if transposed else out) - expected).abs()
        assert errors.max() <= {None: 0, SYMMETRIC: 1 / 253, SYMMETRIC_GROUPS: 1 / 253}.get(kind, 1 / 509)
        assert kind is None or errors[:, :, steps[0][1]].max() > 1e-3, "the tokens were not quantized"


@every_kind
@either_layout
@pytest.mark.parametrize("dynamic", [False, True])
def test_updates(kind, transposed, dynamic):
    steps = [([0, 1, 2], [0, 1, 2]), ([3], [3]), ([11, 1, 5], [11, 1, 5])] + [([6], [6, 7, 8, 9])] * dynamic
    check_updates(new_cache(kind, transposed, dynamic).update, kind, transposed, steps)


@pytest.mark.parametrize(
    ("kind", "transposed", "first_only"),
    [
        (None, True, True),
        (SYMMETRIC, False, False),
        (ASYMMETRIC, True, True),
        (SYMMETRIC_GROUPS, True, False),
        (ASYMMETRIC_GROUPS, False, True),
    ],
)
def test_export_with_a_dynamic_number_of_tokens(kind, transposed, first_only):
    tokens, shape = torch.export.Dim("tokens", min=1, max=LENGTH), (HEADS, 4) if transposed else (4, HEADS)
    example = torch.arange(1 if first_only else 4), torch.rand(BATCH, *shape, DIM), torch.rand(BATCH, *shape, DIM)
    axes = {2 if transposed else 1: tokens}
    shapes = None if first_only else {0: tokens}, axes, axes
    program = torch.export.export(new_cache(kind, transposed), example, dynamic_shapes=shapes, strict=True)
    calls = [node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert {call.namespace for call in calls} == {"aten"}
    module, spans = program.module(), [range(LENGTH), range(3), range(3, 4), range(4, LENGTH)]
    steps = [([span[0]] if first_only else list(span), list(span)) for span in spans]
    check_updates(module, kind, transposed, steps)
    kept = module.k_cache.clone()
    with pytest.raises(RuntimeError, match="input_pos puts a token outside the cache's 12 positions"):
        module(example[0] + 9, *example[1:])
    assert torch.equal(module.k_cache, kept)


def test_a_saved_static_program_mutates_its_int8_buffers():
    example = torch.arange(3), torch.rand(BATCH, 3, HEADS, DIM), torch.rand(BATCH, 3, HEADS, DIM)
    program = torch.export.export(new_cache(ASYMMETRIC, dynamic=False), example, strict=True).run_decompositions()
    mutated = set(program.graph_signature.buffers_to_mutate.values())
    assert mutated == {f"{x}_cache{part}" for x in "kv" for part in ("", "_scales", "_zero_points")}
    assert program.state_dict["k_cache"].dtype == torch.int8
    torch.export.save(program, file := io.BytesIO())
    steps = [(positions, positions) for positions in ([0, 1, 2], [3, 4, 5], [11, 7, 0])]
    check_updates(torch.export.load(file).module(), ASYMMETRIC, False, steps)


@settings(max_examples=60)
@given(
    st.sampled_from(list(QuantizedCacheType)),
    st.sampled_from([0, 1e-30, 1e-3, 1, 1e30]),
    st.sampled_from([0, 5, -5]),
    st.integers(0, 2**32),
)
def test_error_is_within_a_step_of_each_groups_own_range(kind, size, centre, seed):
    cache, x = new_cache(kind), torch.randn(BATCH, LENGTH, HEADS, DIM, generator=torch.Generator().manual_seed(seed))
    x = (x + centre) * size
    x[..., 0] *= 100
    x[..., 6] = 0
    out, _ = cache.update(torch.tensor([0]), x, x)
    assert not out[..., 6].any()
    for group, error in zip(x.split(cache.group_size, -1), (out - x).abs().split(cache.group_size, -1), strict=True):
        reach = group.abs().amax(dim=-1, keepdim=True)
        assert (error <= reach / 253).all()


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes_from_the_start_or_by_conversion(kind, dtype):
    x = torch.rand(BATCH, 2, HEADS, DIM, generator=torch.Generator().manual_seed(0)) * 2 - 1
    x[:, 1] *= 65504 / x[:, 1].abs().amax(dim=-1, keepdim=True)
    for cache in (new_cache(kind, dtype=dtype), new_cache(kind).to(dtype)):
        out, _ = cache.update(torch.tensor([0]), x, x)
        assert out.dtype == dtype
        assert ((out[:, :2] - x).abs() <= 0.015 * x.abs().amax(dim=-1, keepdim=True)).all()


@every_kind
def test_a_smaller_batch_uses_the_first_rows(kind):
    cache, x = new_cache(kind), torch.ones(1, 2, HEADS, DIM, requires_grad=True)
    assert cache.update(torch.tensor([0]), x, x)[0].shape == (1, LENGTH, HEADS, DIM)
    out, _ = cache.update(torch.tensor([2]), *torch.zeros(2, BATCH, 1, HEADS, DIM))
    assert out[:, 0, 0, 0].tolist() == pytest.approx([1, 0])
    assert not any(buffer.requires_grad for buffer in cache.buffers())


@either_layout
def test_from_float_keeps_the_tokens(transposed):
    cache = new_cache(None, transposed)
    k, v = cache.k_cache.uniform_(), cache.v_cache.uniform_()
    nothing = k.narrow(2 if transposed else 1, 0, 0)
    out = QuantizedKVCache.from_float(cache, ASYMMETRIC).update(torch.tensor([0]), nothing, nothing)
    torch.testing.assert_close(out, (k, v), atol=1e-2, rtol=0)


@pytest.mark.parametrize("kind", [None, ASYMMETRIC])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_pos": torch.tensor([11])}, "input_pos puts a token outside the cache's 12 positions: at 11 to 12"),
        ({"input_pos": torch.tensor([0, 12])}, "input_pos puts a token outside"),
        ({"input_pos": torch.tensor([-1, 0])}, "input_pos puts a token outside"),
        ({"input_pos": torch.tensor([0, 1, 2])}, "input_pos has 3 positions, but k has 2 tokens"),
        ({"input_pos": torch.tensor([0.0])}, "input_pos must be an int64 or int32 vector"),
        ({"input_pos": 0}, "input_pos must be a tensor"),
        ({"k": torch.ones(BATCH, HEADS, 2, DIM)}, r"k must have shape \[at most 2, tokens, 3, 17\]"),
        ({"k": torch.ones(3, 2, HEADS, DIM)}, "k must have shape"),
        ({"v": torch.ones(BATCH, 1, HEADS, DIM)}, "v must have k's shape"),
        ({"v": torch.ones(BATCH, 2, HEADS, DIM).long()}, "v must hold floats"),
    ],
)
def test_a_bad_update_is_named_and_writes_nothing(kind, change, message):
    cache, x = new_cache(kind), torch.ones(BATCH, 2, HEADS, DIM)
    before = cache.k_cache.clone()
    with pytest.raises(KvfoldError, match=message):
        cache.update(**{"input_pos": torch.tensor([0]), "k": x, "v": x} | change)
    assert torch.equal(cache.k_cache, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KVCache(1, 0, 1, 1, False, False), "max_seq_length must be"),
        (lambda: KVCache(1, 1, 1, 1, False, False, torch.int8), "dtype must be"),
        (lambda: QuantizedKVCache.from_float(new_cache(SYMMETRIC), SYMMETRIC), "kv_cache must be"),
        (lambda: QuantizedKVCache.from_float(new_cache(None), "int8"), "cache_type must be"),
        (lambda: QuantizedKVCache.from_float(new_cache(None), SYMMETRIC, group_size=8), "group_size is for the group"),
        (lambda: QuantizedKVCache.from_float(new_cache(None), SYMMETRIC_GROUPS, group_size=0), "group_size must be"),
    ],
)
def test_a_bad_cache_is_named(call, message):
    with pytest.raises(KvfoldError, match=message):
        call()
