"""`PagedCache`: crops, beams, copies, and conversion from a `DynamicCache`."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, DynamicCache

from kvfold import KvfoldError, PagedCache
from kvfold.formats.catalog import KV_FORMATS
from tests.hf.support import assert_near, optimized, padded, stock, tokens


def filled(model, ids, kv="int8", **inputs):
    cache = PagedCache(model.config, kv=kv)
    model(ids, past_key_values=cache, **inputs)
    return cache


def check_books(cache):
    tables = cache._rows.tables
    tables[0].pool.check(reference for table in tables for reference in table.references())


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_every_format_is_near_stock(kv):
    model, ids = optimized(weights="f32"), tokens(1, 450)
    cache = filled(model, ids[:, :-8], kv)
    logits, expected = model(ids[:, -8:], past_key_values=cache).logits, stock()(ids).logits[:, -8:]
    assert_near(logits, expected, {"f16": 0.004, "int8": 0.05, "k4v2": 0.7}.get(kv, 0.3))
    opened, packed = cache._rows.shape.groups[0].slot_bytes(KV_FORMATS[kv])
    # Eight pages: the open one, and the newest sealed one in both forms. Coarse formats keep the first in f16, and
    # the coarsest their whole span.
    in_f16, sealed = {"f16": (8, 0), "k8v4": (3, 6), "int4": (5, 6), "k4v2": (5, 6)}.get(kv, (2, 7))
    assert (cache.kv, cache.nbytes) == (kv, in_f16 * opened + sealed * packed)


@pytest.mark.parametrize(("family", "weights"), [("mistral", "f32"), ("gemma2", None)])
@pytest.mark.parametrize(("length", "count"), [(200, 1), (200, 9), (200, 64), (192, 64), (193, 2), (64, 64)])
def test_a_crop_of_up_to_a_page_is_as_a_fresh_run(family, weights, length, count):
    model, ids, more = optimized(family, weights=weights), tokens(1, length), tokens(1, 70, seed=1)
    cache, kept = filled(model, ids, "int4"), length - count
    cache.crop(-count)
    assert cache.get_seq_length() == kept
    fresh = filled(model, ids[:, :kept], "int4") if kept else PagedCache(model.config, kv="int4")
    assert_near(model(more, past_key_values=cache).logits, model(more, past_key_values=fresh).logits, 0.01)
    check_books(cache)


def test_a_deeper_crop_reopens_the_page_from_its_dequantized_values():
    model, ids = optimized(weights="f32"), tokens(1, 300)
    cache = filled(model, ids, "k8v4")
    packed = cache.layers[1].values[:, :, :100]
    cache.crop(-200)
    assert_near(cache.layers[1].values, packed, 0.002)
    fresh = filled(model, ids[:, :100], "k8v4")
    assert (cache.layers[1].values - fresh.layers[1].values).abs().max() > 0.05
    assert_near(*(model(ids[:, 100:105], past_key_values=each).logits for each in (cache, fresh)), 0.2)


def test_a_crop_that_needs_what_left_the_window_is_refused_for_every_row():
    model, inputs = optimized("mistral", weights="f32"), padded([5, 400])
    cache = filled(model, inputs["input_ids"], attention_mask=inputs["attention_mask"])
    before = cache.layers[0].keys
    with pytest.raises(KvfoldError, match="left the attention window"):
        cache.crop(-200)
    assert torch.equal(cache.layers[0].keys, before)
    check_books(cache)


def test_a_window_bounds_the_memory():
    model = optimized("mistral", weights="f32")
    assert filled(model, tokens(1, 320)).nbytes == filled(model, tokens(1, 960)).nbytes


def test_crop_counts_columns_and_refuses_a_length():
    model, inputs = optimized(), padded([30, 12], "right")
    cache = filled(model, inputs["input_ids"], attention_mask=inputs["attention_mask"])
    for argument, lengths in [(0, [30, 12]), (torch.tensor(-10), [20, 12]), (-12, [8, 8]), (-99, [])]:
        cache.crop(argument)
        assert [table.length for table in cache._rows.tables] == lengths
    with pytest.raises(KvfoldError, match="takes -n"):
        cache.crop(8)


_OPERATIONS = st.one_of(
    st.tuples(st.just("feed"), st.integers(1, 70)),
    st.tuples(st.just("crop"), st.integers(1, 64)),
    st.tuples(st.just("reorder"), st.lists(st.integers(0, 5), min_size=1, max_size=4)),
    st.tuples(st.just("copy"), st.none()),
)


@settings(max_examples=12)
@given(st.lists(_OPERATIONS, min_size=3, max_size=6))
def test_any_history_gives_what_a_fresh_run_gives(operations):
    model, ids = optimized("mistral", weights="f32"), tokens(2, 130)
    cache, longest = filled(model, ids), 130
    for seed, (name, argument) in enumerate(operations):
        if name == "feed":
            new = tokens(len(ids), argument, seed=seed + 1)
            model(new, past_key_values=cache)
            ids = torch.cat([ids, new], dim=1)
            longest = max(longest, ids.shape[1])
        elif name == "crop":
            count = min(argument, ids.shape[1] - (longest - 64))
            cache.crop(-count)
            ids = ids[:, : ids.shape[1] - count]
        elif name == "reorder":
            beams = torch.tensor(argument) % len(ids)
            cache.reorder_cache(beams)
            ids = ids[beams]
        else:
            cache = copy.deepcopy(cache)
        check_books(cache)
    assert_near(cache.layers[0].keys, filled(model, ids).layers[0].keys, 0.01)
    last = tokens(len(ids), 1)
    assert_near(*(model(last, past_key_values=each).logits for each in (cache, filled(model, ids))), 0.01)


def test_repeated_rows_share_their_pages_and_selection_frees_them():
    model, ids = optimized(weights="f32"), tokens(2, 200)
    cache = filled(model, ids)
    size = cache.nbytes
    cache.batch_repeat_interleave(3)
    assert (cache.batch_size, cache.nbytes) == (6, size)
    new = tokens(6, 3, seed=1)
    expected = model(new, past_key_values=filled(model, ids.repeat_interleave(3, dim=0))).logits
    assert_near(model(new, past_key_values=cache).logits, expected, 0.01)
    cache.batch_select_indices(torch.tensor([False] * 5 + [True]))
    assert (cache.batch_size, cache.nbytes) == (1, size // 2)
    with pytest.raises(KvfoldError, match="cache of 1"):
        cache.batch_select_indices(torch.tensor([1]))
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)


def test_a_deep_copy_is_independent():
    model, ids = optimized(weights="f32"), tokens(1, 150)
    cache = filled(model, ids[:, :100])
    twin = copy.deepcopy(cache)
    expected = model(ids[:, 100:], past_key_values=cache).logits
    cache.crop(-140)
    model(tokens(1, 150, seed=1), past_key_values=cache)
    assert torch.equal(model(ids[:, 100:], past_key_values=twin).logits, expected)
    assert copy.deepcopy(PagedCache(model.config)).get_seq_length() == 0
    with pytest.raises(KvfoldError, match="cannot be pickled"):
        pickle.dumps(cache)


@pytest.mark.parametrize(("family", "weights"), [("llama", "f32"), ("deepseek_v3", "f32"), ("gemma2", None)])
def test_a_dynamic_cache_is_converted_in_place(family, weights):
    model, reference, (ids, mask) = optimized(family, weights=weights), stock(family), padded([150, 100]).values()
    cache = DynamicCache(config=reference.config)
    reference(ids[:, :140], attention_mask=mask[:, :140], past_key_values=cache)
    logits = [
        model(ids[:, stop - 5 : stop], attention_mask=mask[:, :stop], past_key_values=cache).logits
        for stop in (145, 150)
    ]
    assert isinstance(cache, PagedCache)
    expected = reference(ids, attention_mask=mask)
    assert_near(torch.cat(logits, dim=1), expected.logits[:, 140:])
    for (keys, values, _), layer in zip(cache, expected.past_key_values.layers, strict=True):
        assert_near(keys[0], layer.keys[0])
        assert_near(values[0], layer.values[0])
    if family == "gemma2":
        with pytest.raises(KvfoldError, match="converted at 140"):
            cache.crop(-11)


def test_a_dynamic_cache_of_another_model_is_refused_and_left_as_it_was():
    cache = stock("qwen3")(tokens(1, 5)).past_key_values
    with pytest.raises(KvfoldError, match="layer 0 caches"):
        optimized()(tokens(1, 1), past_key_values=cache)
    assert type(cache) is DynamicCache


@pytest.mark.parametrize("family", ["mistral", "deepseek_v2", "deepseek_v3"])
def test_one_cache_serves_both_paths(family):
    model, ids = optimized(family, weights="f32"), tokens(1, 150)
    cache, logits = PagedCache(model.config, kv="f16"), []
    for index, piece in enumerate(ids.split(50, dim=1)):
        logits.append(model(piece, past_key_values=cache, output_hidden_states=index == 1).logits)
    assert_near(torch.cat(logits, dim=1), stock(family)(ids).logits)


@pytest.mark.parametrize(
    ("config", "kv", "message"),
    [
        ("llama", "int3", "unknown kv format"),
        ("t5", "int8", "encoder-decoder"),
        ("mamba", "int8", "no attention heads"),
        ("qwen3_next", "int8", "linear_attention"),
        ("llama4_text", "int8", "chunked_attention"),
        ("gemma3n_text", "int8", "shares keys and values"),
        (None, "int8", "model.config"),
    ],
)
def test_what_a_cache_cannot_be_made_for(config, kv, message):
    with pytest.raises(KvfoldError, match=message):
        PagedCache(config and AutoConfig.for_model(config), kv=kv)


@pytest.mark.parametrize(("family", "weights"), [("llama", "f32"), ("gemma2", None)])
def test_the_keyword_has_two_names(family, weights):
    model, ids = optimized(family, weights=weights), tokens(1, 70)
    old, new = filled(model, ids[:, :-1]), PagedCache(model.config)
    model(ids[:, :-1], cache=new)
    assert new.get_seq_length() == 69
    assert torch.equal(model(ids[:, -1:], cache=new).logits, model(ids[:, -1:], past_key_values=old).logits)
