"""Sealing: `formats.pages.seal`, with every rounding in the same place."""

from collections.abc import Iterator

import triton
import triton.language as tl

from kvfold.formats.fitting import LEAST_CUT, top_level
from kvfold.kernels.instructions import Seal
from kvfold.kernels.triton.codes import to_fp8
from kvfold.kernels.triton.fitting import covering_grid, fitted_grid, reciprocal
from kvfold.kernels.triton.launch import Launch, View, blocks, power_of_two
from kvfold.kernels.triton.sections import layer_view, tile
from kvfold.kernels.triton.staging import StagedBatch


def seal(op: Seal, batch: StagedBatch) -> Iterator[Launch]:
    if not len(batch.seals):
        return
    layout = batch.pages.layout
    for source, target in zip(layout.open_sections, layout.packed_sections, strict=True):
        section = tile(target)
        lanes = power_of_two(section.lanes)
        depth = min(power_of_two(section.depth), max(32 // section.bits, 4096 // lanes))  # whole words
        yield Launch(
            _seal_kernel,
            (len(batch.seals), batch.pages.open.shape[2], blocks(section.depth, depth)),
            seals=batch.seals,
            open_pages=layer_view(batch.pages.open[..., source.start :], op.layer),
            packed_pages=layer_view(batch.pages.packed, op.layer),
            SECTION=section,
            TOP=top_level(target.element),
            LEAST_CUT=LEAST_CUT.get(target.element),
            DEPTH=depth,
            LANES=lanes,
            num_warps=4 if depth * lanes <= 4096 else 8,
            enable_fp_fusion=False,
        )


@triton.jit
def _seal_kernel(
    seals: tl.tensor,
    open_pages: View,
    packed_pages: View,
    SECTION: tl.constexpr,
    TOP: tl.constexpr,
    LEAST_CUT: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Pack DEPTH depths of one section of one head's page. Each has its own scale and offset."""
    seal, head, first = seals + 2 * tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2) * DEPTH
    slot = tl.load(seal).to(tl.int64)
    if slot < 0:
        return
    source = (open_pages.data + slot * open_pages.row + head * open_pages.head).to(tl.pointer_type(tl.float16))
    page = packed_pages.data + tl.load(seal + 1).to(tl.int64) * packed_pages.row + head * packed_pages.head
    depth, lane = first + tl.arange(0, DEPTH)[:, None], tl.arange(0, LANES)[None, :]
    inside = (depth < SECTION.depth) & (lane < SECTION.lanes)
    matrix = tl.load(source + depth * SECTION.lanes + lane, inside, 0.0).to(tl.float32)
    low = tl.min(tl.where(lane < SECTION.lanes, matrix, float("inf")), 1)[:, None]
    high = tl.max(tl.where(lane < SECTION.lanes, matrix, float("-inf")), 1)[:, None]

    if SECTION.bits < 8:
        scale, offset, step = fitted_grid(matrix, low, high, SECTION.lanes, TOP, LEAST_CUT)
    else:
        scale, offset, step = covering_grid(low, high, TOP, SECTION.integer or SECTION.per_channel)
    levels = tl.clamp((matrix - offset) * reciprocal(step), -TOP, TOP)
    # A GPU's minimum and maximum pass over NaN, and no integer code stands for it, so the scale has to.
    total = tl.sum(matrix, 1)[:, None]
    scale = tl.where(total == total, scale, total)
    header = (page + SECTION.start).to(tl.pointer_type(tl.float16)) + depth
    tl.store(header, scale.to(tl.float16), depth < SECTION.depth)
    tl.store(header + SECTION.depth, offset.to(tl.float16), depth < SECTION.depth)

    if SECTION.integer:
        PER_WORD: tl.constexpr = 32 // SECTION.bits
        codes = (levels + TOP + 2.0**23).to(tl.int32, bitcast=True) & 255  # the adder rounds to nearest even
        codes <<= depth % 4 * 8 + depth % PER_WORD // 4 * SECTION.bits
        words = tl.sum(codes.reshape(DEPTH // PER_WORD, PER_WORD, LANES), 1)
        word = first // PER_WORD + tl.arange(0, DEPTH // PER_WORD)[:, None]
        target = (page + SECTION.codes_start).to(tl.pointer_type(tl.int32)) + word * SECTION.lanes + lane
        tl.store(target, words, (word < SECTION.depth // PER_WORD) & (lane < SECTION.lanes))
    else:
        tl.store(page + SECTION.codes_start + depth * SECTION.lanes + lane, to_fp8(levels, SECTION.element), inside)
