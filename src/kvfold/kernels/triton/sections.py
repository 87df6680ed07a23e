"""A page's keys or values, as kernels see them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvfold.formats.layout import Section
from kvfold.kernels.triton.codes import F16, PAGE, as_f16, half_levels
from kvfold.kernels.triton.launch import View, blocks, power_of_two, view

MAX_SLAB = 128  # channels that a program can unpack at once without running out of registers


class Tile(NamedTuple):
    """A `Section` as compile-time constants. Triton's tiles have edges that are powers of two, so loads are masked."""

    element: int
    bits: int
    integer: bool
    dim: int
    padded_dim: int
    per_channel: bool
    start: int
    codes_start: int
    depth: int
    lanes: int
    channels: int  # the padded dim, rounded up to a power of two
    slab: int  # attention takes the channels in `slabs` runs of this many
    slabs: int


def tile(section: Section, max_slab: int = MAX_SLAB) -> Tile:
    channels = power_of_two(section.padded_dim)
    slab = min(channels, max_slab)
    place = (section.start, section.codes_start, section.depth, section.lanes)
    tiling = (channels, slab, blocks(section.padded_dim, slab))
    element = (section.element.value, section.element.bits, section.element.integer)
    return Tile(*element, section.dim, section.padded_dim, section.per_channel, *place, *tiling)


def layer_view(slots: Tensor, layer: int) -> View:
    """One layer of `Pages.open` or `Pages.packed`. A row is a slot."""
    return view(slots[:, layer])


@triton.jit
def _load_words(
    codes: tl.tensor, SECTION: tl.constexpr, FIRST: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tensor:
    """A slab as uint32 [depths / DOWN, lanes / ACROSS], for words that span so many depths and lanes.

    They are loaded as one row. Given two axes, Triton transposes them on the way in, four bytes at a time.
    """
    HEIGHT: tl.constexpr = (SECTION.slab if SECTION.per_channel else PAGE) // DOWN
    WIDTH: tl.constexpr = (PAGE if SECTION.per_channel else SECTION.slab) // ACROSS
    index = tl.arange(0, HEIGHT * WIDTH)
    if SECTION.per_channel or SECTION.lanes == SECTION.slab:
        index += FIRST // DOWN * WIDTH
        inside = index < SECTION.depth // DOWN * WIDTH
    else:
        across = FIRST // ACROSS + index % WIDTH
        index, inside = index // WIDTH * (SECTION.lanes // ACROSS) + across, across < SECTION.lanes // ACROSS
    return tl.load(codes.to(tl.pointer_type(tl.uint32)) + index, inside, 0).reshape(HEIGHT, WIDTH)


@triton.jit
def read(page: tl.tensor, SECTION: tl.constexpr, SLAB: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    """f16 [depths, lanes]: one slab of an open section, or half the numbers that a packed one stands for.

    Only an open page's first `tokens` tokens were written, and the rest may be NaN: values there are read as zeros.
    """
    FIRST: tl.constexpr = SLAB * SECTION.slab
    TOP: tl.constexpr = FIRST if SECTION.per_channel else 0
    DEPTHS: tl.constexpr = SECTION.slab if SECTION.per_channel else PAGE
    LANES: tl.constexpr = PAGE if SECTION.per_channel else SECTION.slab
    codes = page + SECTION.codes_start
    if SECTION.element == F16:
        depth, lane = TOP + tl.arange(0, DEPTHS)[:, None], FIRST - TOP + tl.arange(0, LANES)[None, :]
        written = depth < SECTION.depth if SECTION.per_channel else (depth < tokens) & (lane < SECTION.lanes)
        matrix = tl.load(codes.to(tl.pointer_type(tl.float16)) + depth * SECTION.lanes + lane, written, 0.0)
        if SECTION.per_channel and SECTION.start > 0:  # a latent
            matrix = tl.where(lane < tokens, matrix, 0.0)
    else:
        if SECTION.integer:
            PER_WORD: tl.constexpr = 32 // SECTION.bits
            levels = half_levels(
                _load_words(codes, SECTION, FIRST, PER_WORD, 1), SECTION.element, (2**SECTION.bits - 1) / 2
            )
            levels = levels.reshape(DEPTHS // PER_WORD, LANES, 4, PER_WORD // 4).permute(0, 3, 2, 1)
        else:
            levels = half_levels(_load_words(codes, SECTION, FIRST, 1, 4), SECTION.element, 0)
        # As words too, because loads of under four bytes a thread aren't run ahead.
        pair = TOP // 2 + tl.arange(0, DEPTHS // 2)
        header, inside = (page + SECTION.start).to(tl.pointer_type(tl.uint32)) + pair, pair < SECTION.depth // 2
        scales = as_f16(tl.load(header, inside, 0)).reshape(DEPTHS)
        offsets = as_f16(tl.load(header + SECTION.depth // 2, inside, 0)).reshape(DEPTHS) * 0.5
        matrix = levels.reshape(DEPTHS, LANES) * scales[:, None] + offsets[:, None]
    return matrix
