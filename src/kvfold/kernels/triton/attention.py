"""Ragged attention straight from pages: one kernel for prefill and decode, whose splits `merge.py` joins.

A program takes one KV head, one split of the pages, and a tile whose rows are (token, query head) pairs of one segment.
So a decode step reads each page once, whatever the group size, and writes (value_dim + 2) floats a row and split.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvfold.formats.layout import PageLayout
from kvfold.kernels.instructions import Attend
from kvfold.kernels.triton.codes import PAGE
from kvfold.kernels.triton.launch import Chip, Launch, View, blocks, fit, view
from kvfold.kernels.triton.merge import merge
from kvfold.kernels.triton.sections import MAX_SLAB, layer_view, tile
from kvfold.kernels.triton.softmax import WIDE, attend_run, query_range, query_slabs
from kvfold.kernels.triton.staging import Queries, StagedBatch

MAX_SPLITS = 64
NO_WINDOW = tl.constexpr(1 << 30)
LOOK_AHEAD = tl.constexpr(128)  # table entries searched at once for the end of a run of pages in one form


class Mask(NamedTuple):
    data: Tensor
    row: int
    head: int
    key: int


def attend(op: Attend, batch: StagedBatch, chip: Chip) -> Iterator[Launch]:
    for queries in batch.queries:
        yield from _attend(op, batch, queries, chip)


class _Tiling(NamedTuple):
    rows: int
    slab: int  # channels that are unpacked at once
    warps: int
    stages: int  # of the pipeline that fetches pages


def _tiling(op: Attend, layout: PageLayout, pairs: int, chip: Chip) -> _Tiling:
    """For segments of so many (token, head) pairs. A thread has 255 registers, and no tile may need more."""
    widest = max(section.padded_dim for section in layout.open_sections)
    plain = op.mask is None and op.slopes is None  # each of these takes a register for every score
    if plain and widest <= MAX_SLAB and pairs > WIDE.value // 2:
        # Each warp takes 16 rows and all of a slab, which is a register a thread for each channel.
        rows, slab, warps = WIDE.value, MAX_SLAB // 2, 8
    else:
        # f16 pages go from shared memory straight to Hopper's matrix units, which takes 16 rows.
        rows = fit(pairs, 8 if layout.format.packs else 16, 32 if widest <= 256 else 16)
        # A page in f16 takes twice the registers on its way in.
        slab, warps = MAX_SLAB, 4 if widest <= (MAX_SLAB if layout.format.packs else MAX_SLAB // 2) else 8
    # Beside packed pages, open ones pass through a few slabs at a time.
    spare = chip.shared_memory - (min(layout.open_bytes, 1 << 16) if layout.format.packs else layout.open_bytes)
    # Looking up a page's slot takes a stage too, so each further page in flight takes two.
    in_flight = min(spare * 3 // 4 // layout.packed_bytes, 2)
    return _Tiling(rows, slab, warps, 1 + 2 * max(in_flight, 0))


def _attend(op: Attend, batch: StagedBatch, queries: Queries, chip: Chip) -> Iterator[Launch]:
    layout, heads, kv_heads = batch.pages.layout, op.queries.shape[1], batch.pages.open.shape[2]
    group, width = heads // kv_heads, batch.open_table.shape[1]
    window = op.window if op.window is not None and op.window < NO_WINDOW.value else None

    rows, slab, warps, stages = _tiling(op, layout, queries.tokens * group, chip)
    keys, values, packed_keys, packed_values = (
        tile(section, slab) for section in layout.open_sections + layout.packed_sections
    )
    tiles = blocks(queries.tokens * group, rows)
    reach = width if window is None else min(width, blocks(2 * window, PAGE.value))
    # Two programs fit on a processor, and two rounds of them even out sequences of unlike length.
    splits = max(1, min(4 * chip.processors // (len(queries.segments) * tiles * kv_heads), reach // 4, MAX_SPLITS))

    partial = op.out.new_empty(len(queries.rows), heads, splits, values.channels)
    sums = op.out.new_empty(len(queries.rows), heads, splits, 2)
    yield Launch(
        _attend_kernel,
        (len(queries.segments) * tiles, kv_heads, splits),
        queries=view(op.queries),
        latent_queries=None if op.latent_queries is None else view(op.latent_queries),
        open_pages=layer_view(batch.pages.open, op.layer),
        packed_pages=layer_view(batch.pages.packed, op.layer) if layout.format.packs else None,
        open_table=batch.open_table,
        packed_table=batch.packed_table,
        width=width,
        segments=queries.segments,
        tiles=tiles,
        window=window,
        ahead=op.ahead,
        scale=float(op.scale),
        softcap=None if op.softcap is None else float(op.softcap),
        slopes=op.slopes,
        mask=None if op.mask is None else Mask(op.mask, *op.mask.stride()),
        partial=partial,
        sums=sums,
        KEYS=keys,
        VALUES=values,
        PACKED_KEYS=packed_keys,
        PACKED_VALUES=packed_values,
        GROUP=group,
        CAUSAL=op.causal,
        SPAN=layout.format.span,
        ROWS=rows,
        STAGES=stages,
        num_warps=warps,
    )
    yield merge(op, layout, queries.rows, partial, sums)


@triton.jit
def _next_run(tables: tl.tuple, own_span: tl.tensor, page: tl.tensor, end: tl.tensor, PACKED: tl.constexpr) -> tl.tuple:
    """The start and end of the first run, from `page` on, of pages that are read in one form. It may be empty.

    A page that has both forms is read open if it is `own_span` or later.
    """
    near, limit = page + tl.arange(0, LOOK_AHEAD), tl.minimum(page + LOOK_AHEAD, end)
    packed = tl.load(tables[1] + near, near < end, -1) >= 0
    packed &= tl.load(tables[0] + near, (near >= own_span) & (near < end), -1) < 0
    wanted = packed if PACKED else ~packed
    start = tl.min(tl.where(wanted & (near < limit), near, limit), 0)
    return start, tl.min(tl.where(~wanted & (near > start) & (near < limit), near, limit), 0)


@triton.jit(do_not_specialize=["tiles", "window"])
def _attend_kernel(
    queries: View,
    latent_queries: View,
    open_pages: View,
    packed_pages: View,
    open_table: tl.tensor,
    packed_table: tl.tensor,
    width: tl.tensor,
    segments: tl.tensor,
    tiles: tl.tensor,
    window: tl.tensor,
    ahead: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    slopes: tl.tensor,
    mask: Mask,
    partial: tl.tensor,
    sums: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PACKED_KEYS: tl.constexpr,
    PACKED_VALUES: tl.constexpr,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # Last segment first: in a causal prompt it has the most to do.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    segment, first_pair = segments + index // tiles * 6, index % tiles * ROWS
    count = tl.load(segment + 3)
    if first_pair >= count * GROUP:
        return
    table, length, first = tl.load(segment).to(tl.int64) * width, tl.load(segment + 1), tl.load(segment + 2)
    kv_head, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    pair = first_pair + tl.arange(0, ROWS)
    token, head = tl.minimum(pair // GROUP, count - 1), kv_head * GROUP + pair % GROUP  # spare rows repeat a token
    row = (tl.load(segment + 4) + token).to(tl.int64)

    q, latent_q, slope, mask_rows, mask_step = (
        queries.data + row * queries.row + head * queries.head,
        None,
        None,
        None,
        None,
    )
    if latent_queries is not None:
        latent_q = latent_queries.data + row * latent_queries.row + head * latent_queries.head
    if slopes is not None:
        slope = tl.load(slopes + head)
    if mask is not None:
        mask_rows, mask_step = mask.data + row * mask.row + head * mask.head, mask.key
    up, down = query_range(q, latent_q, KEYS, VALUES)

    # Row r sees keys since[r] to until[r] - 1.
    position, since, page = first + token, None, 0
    until = tl.minimum(position + (1 if CAUSAL else NO_WINDOW if window is None else window), length)
    if ahead is not None:
        until += tl.minimum(tl.maximum(tl.load(ahead + row), 0), length - until)
        if window is not None:
            until = tl.minimum(until, position + window)
    if window is not None:
        since, page = position - window + 1, tl.maximum(first - window + 1, 0) // PAGE
    end = (tl.max(until, 0) + PAGE - 1) // PAGE
    share = (tl.maximum(end - page, 0) + splits - 1) // splits
    page += split * share
    end = tl.minimum(page + share, end)

    rows = ((2 * down * scale)[:, None], position, until, length)
    out: tl.tuple = ()
    for _ in tl.static_range(tl.constexpr(VALUES.slabs)):
        out += (tl.full([ROWS, VALUES.slab], 0.0, tl.float32),)
    state = (tl.full([ROWS], float("-inf"), tl.float32), tl.full([ROWS], 0.0, tl.float32), out)
    tables, own_span = (open_table + table, packed_table + table), first // (SPAN * PAGE) * SPAN if CAUSAL else end

    # A branch on each page's form would keep loads from running ahead, so pages are taken in runs of one form. And
    # each form has a loop of its own: in a shared one, the addresses and queries of both would hold registers.
    opened = (open_pages.data + kv_head * open_pages.head, open_pages.row, open_table + table)
    slabs = query_slabs(q, latent_q, up, KEYS, VALUES)
    if packed_pages is None:
        state = attend_run(
            state, opened, page, end, slabs, rows, since, softcap, slope, mask_rows, mask_step, KEYS, VALUES, STAGES
        )
    else:
        stop = page
        while stop < end:  # open pages are few, and buffers for them would halve the programs that fit
            start, stop = _next_run(tables, own_span, stop, end, False)
            state = attend_run(
                state, opened, start, stop, slabs, rows, since, softcap, slope, mask_rows, mask_step, KEYS, VALUES, 1
            )
        if ROWS < WIDE:  # these take their queries in the order of the codes
            slabs = query_slabs(q, latent_q, up, PACKED_KEYS, PACKED_VALUES)
        sealed = (packed_pages.data + kv_head * packed_pages.head, packed_pages.row, packed_table + table)
        while page < end:
            start, page = _next_run(tables, own_span, page, end, True)
            state = attend_run(
                state, sealed, start, page, slabs, rows, since, softcap, slope, mask_rows, mask_step,
                PACKED_KEYS, PACKED_VALUES, STAGES,
            )  # fmt: skip

    best, total, out = state
    # Rows are numbered afresh, so that their tokens and heads needn't stay in registers through the loops.
    before = tl.load(segment + 5) * GROUP
    pair = before + first_pair + tl.arange(0, ROWS)
    target = (((pair // GROUP).to(tl.int64) * tl.num_programs(1) + kv_head) * GROUP + pair % GROUP) * splits + split
    real = pair < before + count * GROUP
    tl.store(sums + 2 * target, best, real)
    tl.store(sums + 2 * target + 1, total, real)
    channels = partial + target[:, None] * VALUES.channels + tl.arange(0, VALUES.slab)[None, :]
    for slab in tl.static_range(tl.constexpr(VALUES.slabs)):
        tl.store(channels + slab * VALUES.slab, out[slab], real[:, None])
