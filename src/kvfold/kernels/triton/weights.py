"""Tiles of a weight matrix, as `row_major.py` stores it."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvfold.formats import catalog
from kvfold.kernels.triton.codes import F32, GROUP, INT4, INT8, float_levels, half_levels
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
def load_tile(
    matrix: tl.tensor,
    height: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    W: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """DEPTH columns from `start`, as levels [rows, groups, 32] and scales [rows, groups], in float32 or f16.

    `row` is int64, and each is below `height`. Unscaled weights have scales of 1, and scaled ones in f16 are halved.
    """
    ROWS: tl.constexpr = row.shape[0]
    if W.scaled:
        PER_WORD: tl.constexpr = 32 // W.bits
        word = tl.multiple_of(start // PER_WORD, DEPTH // PER_WORD) + tl.arange(0, DEPTH // PER_WORD)[None, :]
        codes = matrix.to(tl.pointer_type(tl.uint32))
        words = tl.load(codes + row[:, None] * (W.width // PER_WORD) + word, word < W.width // PER_WORD, 0)
        if W.element == INT8:
            words ^= 0x80808080  # two's complement -> code + 128
        if tl.float16 == DTYPE:
            levels = half_levels(words, W.element, 2 ** (W.bits - 1))
        elif W.element == INT8 or W.element == INT4:
            levels = float_levels(words, W.bits)
        else:
            levels = 2 * half_levels(words, W.element, 0)
        group = tl.multiple_of(start // GROUP, DEPTH // GROUP) + tl.arange(0, DEPTH // GROUP)[None, :]
        header = (codes + tl.cast(height, tl.int64) * (W.width // PER_WORD)).to(tl.pointer_type(tl.float16))
        scales = tl.load(header + row[:, None] * (W.width // GROUP) + group, group < W.width // GROUP, 0.0)
    else:
        column = start + tl.arange(0, DEPTH)[None, :]
        index, scales = row[:, None] * W.width + column, tl.full([ROWS, DEPTH // GROUP], 1.0, DTYPE)
        if W.element == F32:
            levels = tl.load(matrix.to(tl.pointer_type(tl.float32)) + index, column < W.width, 0.0)
        else:  # bf16 is the top half of a float32
            bits = tl.load(matrix.to(tl.pointer_type(tl.uint16)) + index, column < W.width, 0)
            levels = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return levels.to(DTYPE).reshape(ROWS, DEPTH // GROUP, GROUP), scales.to(DTYPE)
