"""The one pass from a file's bytes to panels, against unpacking the same rows and writing them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.errors import KvfoldError
from kvfold.formats.planes import from_planes, plane_kinds, plane_packing
from kvfold.formats.weight_format import WEIGHT_FORMATS
from kvfold.kernels.cpu import CpuBackend
from kvfold.models.compute.matrix import keep_weight
from kvfold.models.files.gguf.blocks import EXACT, stored_matrix
from kvfold.models.files.gguf.header import FileTensor
from kvfold.models.storage.stored import PackedReader, StoredMatrix
from tests.kernels.schemes import SCHEMES

FORMATS = (WEIGHT_FORMATS | SCHEMES).values()
BACKEND = CpuBackend(threads=2)
ORDERS = st.lists(st.integers(0, 39), min_size=1, max_size=50).map(torch.tensor)
SEEDS = st.integers(0, 2**32)


def gguf_matrix(kind, blocks, seed):
    columns, size = GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(seed).integers(0, 256, (40, blocks * size), np.uint8)
    return stored_matrix(FileTensor(kind, (40, blocks * columns), data))


def converted_matrix(format, blocks, seed):
    packing, random = plane_packing(format), np.random.default_rng(seed)
    columns = blocks * packing.columns
    planes = tuple(random.integers(0, 256, (40, blocks * size), np.uint8) for size in packing.sizes)

    def read(rows):
        kinds = zip(plane_kinds(format, columns).items(), planes, strict=True)
        return from_planes(
            format, columns, {name: torch.from_numpy(x)[rows].view(kind[0]) for (name, kind), x in kinds}
        )

    return StoredMatrix(format, (40, columns), PackedReader(read, packing, planes))


def unpacked(matrix):
    return replace(matrix, read=lambda rows: matrix.read(rows))


def finite_rows(matrix):
    found = matrix.read(matrix.row_numbers())
    floats = [each for each in (found.scales, found.offsets) if each is not None]
    return torch.cat([torch.zeros(40, 1), *floats], dim=1).isfinite().all(dim=1)


def check(matrix, order):
    """The bytes are random, so some rows have scales that are not finite."""
    finite = finite_rows(matrix)
    for row in (~finite).nonzero()[:3]:
        with pytest.raises(KvfoldError, match="the weights hold NaN"):
            keep_weight(BACKEND, [matrix.take_rows(torch.cat([order[finite[order]], row]))])
    good = finite.nonzero()[:, 0]
    stack = [matrix.take_rows(good).take_rows(rows % len(good)) for rows in (order, order.flip(0))]
    assert all(isinstance(each.read, PackedReader) for each in stack)
    assert torch.equal(keep_weight(BACKEND, stack).data, keep_weight(BACKEND, [*map(unpacked, stack)]).data)


@pytest.mark.parametrize("kind", EXACT, ids=lambda kind: kind.name)
@settings(max_examples=6, deadline=None)
@given(blocks=st.integers(1, 5), seed=SEEDS, order=ORDERS)
def test_a_gguf_type_gives_the_same_panels(kind, blocks, seed, order):
    check(gguf_matrix(kind, blocks, seed), order)


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
@settings(max_examples=4, deadline=None)
@given(blocks=st.integers(1, 3), seed=SEEDS, order=ORDERS)
def test_a_converted_format_gives_the_same_panels(format, blocks, seed, order):
    check(converted_matrix(format, blocks, seed), order)


def test_a_matrix_of_several_calls_gives_the_same_panels(monkeypatch):
    monkeypatch.setattr("kvfold.models.compute.matrix.PACKED_WEIGHTS", 1)
    check(gguf_matrix(next(iter(EXACT)), 2, 0), torch.arange(40))


def test_what_does_not_fit_is_refused():
    matrix = gguf_matrix(next(iter(EXACT)), 2, 0)
    weight, packing, (plane,) = BACKEND.new_weight(matrix.format, 16, 64), matrix.read.packing, matrix.read.planes

    def altered(**maps):
        other = replace(packing)
        vars(other)["bit_maps"] = packing.bit_maps | maps
        return other

    codes = packing.bit_maps["codes"]
    good = {"packing": packing, "planes": [plane], "rows": torch.arange(16)}
    faults = [
        ("row 40 is not among", {"rows": torch.tensor([40])}),
        ("row -1 is not among", {"rows": torch.tensor([-1])}),
        ("17 rows from 0 do not fit", {"rows": torch.arange(17)}),
        ("rows must be a contiguous vector of 64-bit", {"rows": torch.arange(16).int()}),
        ("has 1 planes, not 2", {"planes": [plane, plane]}),
        ("must be a contiguous uint8 array", {"planes": [plane[:, ::2]]}),
        ("not 2 blocks of 18", {"planes": [plane[:, :18].copy()]}),
        ("in blocks of 48", {"packing": replace(packing, columns=48)}),
        ("lacks part of a field", {"packing": altered(scales=None)}),
        ("a bit beyond its block", {"packing": altered(codes=codes._replace(sources=codes.sources + 1))}),
        ("a table of scales is 256", {"packing": replace(packing, scale_table=np.zeros(3, np.uint16))}),
    ]
    for cause, fault in faults:
        with pytest.raises(KvfoldError, match=cause):
            BACKEND.write_packed(weight, **good | fault)
