"""The mask cache."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold import KvfoldError
from kvfold.ops import MaskCache, alibi_slopes


def visible(tokens, offset, window=None):
    rows = [[0 <= offset + i - j < (window or 10**9) for j in range(offset + tokens)] for i in range(tokens)]
    return torch.tensor(rows, dtype=torch.bool).view(1, 1, tokens, offset + tokens)


def bias(tokens, offset, heads, window=None):
    distance = torch.arange(offset + tokens) - offset - torch.arange(tokens)[:, None]
    return torch.where(visible(tokens, offset, window), alibi_slopes(heads)[:, None, None] * distance, -torch.inf)


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [
        (1, [8]),
        (6, [2, 4, 6, 8, 1, 3]),
        (12, [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]),
        (40, [k / 4 for k in range(1, 33)] + [0.125, 0.375, 0.625, 0.875, 1.125, 1.375, 1.625, 1.875]),
    ],
)
def test_alibi_slopes(heads, exponents):
    assert alibi_slopes(heads).tolist() == pytest.approx([2**-exponent for exponent in exponents])


@settings(max_examples=60)
@given(
    st.sampled_from([0, 300, 5000, 10**6]),
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 70), st.sampled_from([None, 1, 8]), st.booleans()), max_size=12
    ),
)
def test_any_requests_get_the_right_masks_within_the_limit(limit, requests):
    cache = MaskCache(max_bytes=limit)
    for tokens, offset, window, alibi in requests:
        mask = cache.get(tokens, offset, window=window, alibi_heads=3 if alibi else None)
        assert torch.equal(mask, bias(tokens, offset, 3, window) if alibi else visible(tokens, offset, window))
        assert cache.nbytes <= limit


def test_a_decode_loop_shares_a_few_buffers():
    cache = MaskCache()
    masks = [cache.get(1, offset) for offset in range(1024)]
    assert len({mask.untyped_storage().data_ptr() for mask in masks}) == 11
    assert cache.nbytes == 1024


def test_the_buffer_used_longest_ago_goes_first():
    cache = MaskCache(max_bytes=256)
    first, second = cache.get(1, 127, window=1), cache.get(1, 127, window=2)
    cache.get(1, 127, window=1)
    cache.get(1, 127, window=3)
    assert cache.get(1, 127, window=1).data_ptr() == first.data_ptr()
    assert cache.get(1, 127, window=2).data_ptr() != second.data_ptr()


def test_each_dtype_and_device_has_its_own():
    cache = MaskCache()
    assert cache.get(3, 2, device="meta").device.type == "meta"
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        expected = torch.where(visible(3, 2), 0, -torch.inf).to(dtype)
        torch.testing.assert_close(cache.get(3, 2, dtype=dtype), expected)
    assert torch.equal(cache.get(3, 2), visible(3, 2))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_overwriting_a_mask_does_not_spoil_the_next(mode):
    cache = MaskCache()
    with mode():
        cache.get(4, 2).fill_(True)
    assert torch.equal(cache.get(4, 2), visible(4, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_apply_to_scores_of_changing_shapes(dtype):
    cache = MaskCache()
    for tokens, offset in ((4, 0), (1, 300), (3, 7)):
        scores = torch.randn(2, 6, tokens, offset + tokens).to(dtype)
        scores[~visible(tokens, offset).expand_as(scores)] = torch.nan
        windowed = scores.masked_fill(~visible(tokens, offset, 5), -torch.inf)
        assert torch.equal(cache.apply(scores, window=5), windowed)
        biased = (scores.nan_to_num() + bias(tokens, offset, 6)).to(dtype)
        assert torch.equal(cache.apply(scores, alibi_heads=6), biased)


def test_masks_suit_scaled_dot_product_attention():
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    attend = torch.nn.functional.scaled_dot_product_attention
    out = attend(q[:, :, 6:], k, v, attn_mask=MaskCache().get(3, 6))
    torch.testing.assert_close(out, attend(q, k, v, is_causal=True)[:, :, 6:])


def test_many_threads():
    cache, requests = MaskCache(max_bytes=2000), [(1 + n % 7, n * 13 % 90, 1 + n % 5) for n in range(300)]
    with ThreadPoolExecutor(8) as pool:
        masks = list(pool.map(lambda request: cache.get(*request[:2], window=request[2]), requests))
    assert all(torch.equal(mask, visible(*request)) for mask, request in zip(masks, requests, strict=True))
    assert cache.nbytes <= 2000


def test_a_copy_keeps_the_limit():
    cache = copy.deepcopy(MaskCache(max_bytes=10))
    assert cache.get(4, 4).any()
    assert cache.nbytes == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.get(-1), "tokens must be"),
        (lambda cache: cache.get(1, 0.5), "offset must be"),
        (lambda cache: cache.get(1, window=0), "window must be"),
        (lambda cache: cache.get(1, alibi_heads=0), "alibi_heads must be"),
        (lambda cache: cache.get(1, dtype=torch.int32), "dtype must be"),
        (lambda cache: cache.get(1, alibi_heads=2, dtype=torch.bool), "dtype must be"),
        (lambda cache: cache.apply(torch.zeros(3, 2)), "scores has 3 queries but only 2 keys"),
        (lambda cache: cache.apply(torch.zeros(3)), "scores must be"),
        (lambda cache: cache.apply(torch.zeros(3, 2, 2), alibi_heads=4), "scores must have shape"),
        (lambda cache: MaskCache(max_bytes=-1), "max_bytes must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(KvfoldError, match=message):
        call(MaskCache())
