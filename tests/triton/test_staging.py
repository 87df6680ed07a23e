"""Bucketing and staging, which need no kernel."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvfold.formats.catalog import KV_FORMATS, PAGE
from kvfold.formats.layout import PageLayout
from kvfold.kernels.batch import Batch, Pages
from kvfold.kernels.triton.staging import Staging

LAYOUT = PageLayout(KV_FORMATS["int8"], 16, 16)
PAGES = Pages(LAYOUT, *(torch.zeros(2, 1, 1, size).byte() for size in (LAYOUT.open_bytes, LAYOUT.packed_bytes)))


def batch_of(*sizes, seals=0, width=100):
    """Each size is a sequence's (length, count)."""
    lengths, counts = zip(*sizes, strict=True)
    table = np.arange(len(sizes) * width).reshape(-1, width)
    arrays = ([0, *accumulate(counts)], lengths, table, table + 1, np.arange(sum(counts)), np.ones((seals, 2)))
    return Batch(PAGES, *(np.array(array, np.int32) for array in arrays))


def stage(batch):
    return Staging(int(batch.starts[-1]), [batch])


@given(st.lists(st.tuples(st.integers(0, 2000), st.sampled_from([0, 1, 1, 2, 5, 64, 65, 200])), min_size=1, max_size=9))
def test_every_query_is_in_one_segment_within_one_page(sizes):
    batch = batch_of(*sizes, seals=3)
    staging = stage(batch)
    array = np.full(staging.size, 777, np.int32)
    staging.write(array)
    step = staging.step(torch.from_numpy(array))
    (staged,), found = step.batches, []
    for queries in staged.queries:
        for sequence, length, position, count, row, index in queries.segments.tolist():
            if count != -1:
                assert 0 < count <= queries.tokens
                assert position // PAGE == (position + count - 1) // PAGE
                assert queries.rows[index : index + count].tolist() == list(range(row, row + count))
                found += [(row + i, sequence, length, position + i) for i in range(count)]
    expected = [(s, length, at) for s, (length, count) in enumerate(sizes) for at in range(length - count, length)]
    assert sorted(found) == [(row, *query) for row, query in enumerate(expected)]
    assert sum(int((queries.rows >= 0).sum()) for queries in staged.queries) == step.live == len(expected) <= step.rows

    used = -(-max(batch.lengths) // PAGE)
    assert staged.packed_table[: len(sizes), :used].tolist() == batch.packed_table[:, :used].tolist()
    assert staged.slots.tolist() == batch.slots.tolist() + [-1] * (step.rows - len(expected))
    assert staged.seals.tolist() == [[1, 1]] * 3 + [[-1, -1]] * (len(staged.seals) - 3)
    views = (staged.open_table, staged.packed_table, staged.slots, staged.seals, *(q.rows for q in staged.queries))
    assert all(view.storage_offset() % 4 == 0 for view in views)


def test_a_long_generation_has_few_shapes():
    steps = (batch_of((n, 1), (n + 7, 1), (n // 2, 1), seals=(n % PAGE == 0) * (1 + n % 3)) for n in range(2, 4000, 2))
    assert len({stage(batch).shape for batch in steps}) == 6  # tables of 16, 32 and 64 pages, sealing or not


def test_batches_share_a_bucket_up_to_a_power_of_two():
    shapes = [stage(batch_of(*[(100, 1)] * sequences)).shape for sequences in range(1, 10)]
    assert [shapes.index(shape) + 1 for shape in shapes] == [1, 2, 3, 3, 5, 5, 5, 5, 9]


def test_the_shape_ignores_unused_width_but_not_where_the_pages_are():
    batch = batch_of((100, 1))
    assert stage(batch).shape == stage(batch_of((100, 1), width=2)).shape
    assert stage(batch).shape != stage(replace(batch, pages=replace(PAGES, packed=PAGES.packed.clone()))).shape
