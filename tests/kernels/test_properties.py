"""Attention at shapes that nobody thought to list."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.formats.catalog import KV_FORMATS
from tests.kernels.paging import Shape, Step, check
from tests.kernels.rig import Rig


@pytest.mark.heavy
@settings(max_examples=25)
@given(
    shape=st.builds(
        Shape,
        st.sampled_from(list(KV_FORMATS)),
        st.integers(1, 3),
        st.integers(1, 9),
        st.integers(8, 70),
        st.integers(8, 70),
    ),
    sizes=st.lists(st.tuples(st.integers(0, 600), st.integers(1, 40)), min_size=1, max_size=3),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 300),
    strided=st.booleans(),
)
def test_any_shape(backend, shape, sizes, causal, window, strided):
    torch.manual_seed(0)
    step = Step.random(Rig(backend, strided), shape, *[(cached + new, new) for cached, new in sizes])
    check(step, slack=1.5, causal=causal, window=window)
