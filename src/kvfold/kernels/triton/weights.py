"""Tiles of a weight matrix, as `row_major.py` stores it."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvfold.formats import catalog
from kvfold.kernels.triton.codes import BF16, F32, GROUP, INT4, INT8, half_levels
from kvfold.kernels.weight import Weight


class Format(NamedTuple):
    """What a kernel knows of a weight when it is compiled."""

    element: int
    bits: int
    scaled: bool
    columns: int
    width: int  # columns, with the padding that is stored


def weight_format(weight: Weight) -> Format:
    element = weight.element
    width = catalog.round_up(weight.columns, catalog.GROUP) if element.scaled else weight.columns
    return Format(element.value, element.bits, element.scaled, weight.columns, width)


@triton.jit
def load_floats(matrix: tl.tensor, row: tl.tensor, start: tl.tensor, W: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """float32 [rows, DEPTH] of an unscaled matrix, from column `start`. `row` is int64, and every row exists."""
    column = start + tl.arange(0, DEPTH)[None, :]
    index = row[:, None] * W.width + column
    if W.element == F32:
        numbers = tl.load(matrix.to(tl.pointer_type(tl.float32)) + index, column < W.width, 0.0)
    else:
        tl.static_assert(W.element == BF16)
        bits = tl.load(matrix.to(tl.pointer_type(tl.uint16)) + index, column < W.width, 0)
        numbers = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return numbers


@triton.jit
def load_codes(
    matrix: tl.tensor, height: tl.tensor, row: tl.tensor, start: tl.tensor, W: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tuple:
    """The same of a scaled matrix of `height` rows: f16 half levels [rows, groups, 32] and scales [rows, groups]."""
    PER_WORD: tl.constexpr = 32 // W.bits
    word = tl.multiple_of(start // PER_WORD, DEPTH // PER_WORD) + tl.arange(0, DEPTH // PER_WORD)[None, :]
    codes = matrix.to(tl.pointer_type(tl.uint32))
    words = tl.load(codes + row[:, None] * (W.width // PER_WORD) + word, word < W.width // PER_WORD, 0)
    if W.element == INT8:
        words ^= 0x80808080  # two's complement -> code + 128
    levels = half_levels(words, W.element, 8 if W.element == INT4 else 128)
    group = tl.multiple_of(start // GROUP, DEPTH // GROUP) + tl.arange(0, DEPTH // GROUP)[None, :]
    scales = (codes + tl.cast(height, tl.int64) * (W.width // PER_WORD)).to(tl.pointer_type(tl.float16))
    scales = tl.load(scales + row[:, None] * (W.width // GROUP) + group, group < W.width // GROUP, 0.0)
    return levels.reshape(row.shape[0], DEPTH // GROUP, GROUP), scales
