"""A page's keys or values, as kernels see them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvfold.formats.layout import Part
from kvfold.kernels.triton.codes import F16, INT4, INT8, as_f16, half_levels
from kvfold.kernels.triton.launch import View, power_of_two, view


class Tile(NamedTuple):
    """A `Part` as compile-time constants. Triton's tiles have sides that are powers of two, so loads are masked."""

    element: int
    dim: int
    per_channel: bool
    start: int
    codes_start: int
    depth: int
    lanes: int
    channels: int  # the padded dim, rounded up to a power of two
    tile_depth: int
    tile_lanes: int


def tile(part: Part) -> Tile:
    sides = (power_of_two(side) for side in (part.padded_dim, part.depth, part.lanes))
    return Tile(
        part.element.value, part.dim, part.per_channel, part.start, part.codes_start, part.depth, part.lanes, *sides
    )


def layer_view(slots: Tensor, layer: int) -> View:
    """One layer of `Pages.open` or `Pages.packed`. A row is a slot."""
    return view(slots[:, layer])


@triton.jit
def _load_words(codes: tl.tensor, PART: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    """uint32 [depth / DOWN, lanes / ACROSS], for words that span so many depths and lanes.

    They are loaded as one row. Given two axes, Triton transposes them on the way in, four bytes at a time.
    """
    HEIGHT: tl.constexpr = PART.tile_depth // DOWN
    WIDTH: tl.constexpr = PART.tile_lanes // ACROSS
    index = tl.arange(0, HEIGHT * WIDTH)
    if PART.lanes == PART.tile_lanes:
        inside = index < PART.depth // DOWN * WIDTH
    else:
        inside = index % WIDTH < PART.lanes // ACROSS
        index = index // WIDTH * (PART.lanes // ACROSS) + index % WIDTH
    return tl.load(codes.to(tl.pointer_type(tl.uint32)) + index, inside, 0).reshape(HEIGHT, WIDTH)


@triton.jit
def read(page: tl.tensor, PART: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    """f16 [depth, lanes]: an open part, or half the numbers that a packed one stands for.

    Only an open page's first `tokens` tokens were written, and the rest may be NaN: values there are read as zeros.
    """
    codes = page + PART.codes_start
    if PART.element == F16:
        depth, lane = tl.arange(0, PART.tile_depth)[:, None], tl.arange(0, PART.tile_lanes)[None, :]
        written = depth < PART.depth if PART.per_channel else (depth < tokens) & (lane < PART.lanes)
        matrix = tl.load(codes.to(tl.pointer_type(tl.float16)) + depth * PART.lanes + lane, written, 0.0)
        if PART.per_channel and PART.start > 0:  # a latent
            matrix = tl.where(lane < tokens, matrix, 0.0)
    else:
        if PART.element == INT8:
            levels = half_levels(_load_words(codes, PART, 4, 1), INT8, 127.5).permute(0, 2, 1)
        elif PART.element == INT4:
            levels = half_levels(_load_words(codes, PART, 8, 1), INT4, 7.5)
            levels = levels.reshape(PART.tile_depth // 8, PART.tile_lanes, 4, 2).permute(0, 3, 2, 1)
        else:
            levels = half_levels(_load_words(codes, PART, 1, 4), PART.element, 0)
        # As words too, because loads of under four bytes a thread aren't run ahead.
        pair = tl.arange(0, PART.tile_depth // 2)
        header, inside = (page + PART.start).to(tl.pointer_type(tl.uint32)) + pair, pair < PART.depth // 2
        scales = as_f16(tl.load(header, inside, 0)).reshape(PART.tile_depth)
        offsets = as_f16(tl.load(header + PART.depth // 2, inside, 0)).reshape(PART.tile_depth) * 0.5
        levels = levels.reshape(PART.tile_depth, PART.tile_lanes)
        matrix = levels * scales[:, None] + offsets[:, None]
    return matrix
