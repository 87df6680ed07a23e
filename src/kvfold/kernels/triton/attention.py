"""Ragged attention straight from pages: one kernel for prefill and decode, and one that merges its splits.

A program takes one KV head, one split of the pages, and a tile whose rows are (token, query head) pairs of one segment.
So a decode step reads each page once, whatever the group size, and writes (value_dim + 2) floats a row and split.
"""

# ruff: noqa: SIM109  (Triton has no `in`)

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvfold.kernels.instructions import Attend
from kvfold.kernels.triton.codes import F16, INT4, INT8, PAGE, by_pairs, f16_range, hadamard
from kvfold.kernels.triton.launch import Chip, Launch, View, blocks, fit, power_of_two, view
from kvfold.kernels.triton.parts import layer_view, read, tile
from kvfold.kernels.triton.staging import Queries, StagedBatch

NO_WINDOW = tl.constexpr(1 << 30)
MAX_SPLITS = 64
LOOK_AHEAD = tl.constexpr(128)  # table entries searched at once for the end of a run of pages in one form
LOG2_E = tl.constexpr(1.4426950408889634)
LIFT = tl.constexpr(13)  # softmax weights are held times 2**LIFT, so that f16 doesn't flush a long tail of small ones


class Mask(NamedTuple):
    data: Tensor
    row: int
    head: int
    key: int


def attend(op: Attend, batch: StagedBatch, chip: Chip) -> Iterator[Launch]:
    for queries in batch.queries:
        yield from _attend(op, batch, queries, chip)


def _attend(op: Attend, batch: StagedBatch, queries: Queries, chip: Chip) -> Iterator[Launch]:
    layout, heads, kv_heads = batch.pages.layout, op.queries.shape[1], batch.pages.open.shape[2]
    (keys, values), (packed_keys, packed_values) = map(tile, layout.open_parts), map(tile, layout.packed_parts)
    group, width = heads // kv_heads, batch.open_table.shape[1]
    window = op.window if op.window is not None and op.window < NO_WINDOW.value else None

    rows = fit(queries.tokens * group, 8, 128 if max(keys.channels, values.channels) <= 128 else 32)
    tiles = blocks(queries.tokens * group, rows)
    reach = width if window is None else min(width, blocks(2 * window, PAGE.value))
    splits = max(1, min(4 * chip.processors // (len(queries.segments) * tiles * kv_heads), reach // 4, MAX_SPLITS))

    partial = op.out.new_empty(len(queries.rows), heads, splits, values.channels)
    sums = op.out.new_empty(len(queries.rows), heads, splits, 2)
    mask = op.mask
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
        scale=float(op.scale),
        softcap=None if op.softcap is None else float(op.softcap),
        slopes=op.slopes,
        mask=None if mask is None else Mask(mask, *mask.stride()),
        partial=partial,
        sums=sums,
        KEYS=keys,
        VALUES=values,
        PACKED_KEYS=packed_keys,
        PACKED_VALUES=packed_values,
        GROUP=group,
        CAUSAL=op.causal,
        ROWS=rows,
        STAGES=5,
        num_warps=8 if rows == 128 else 4,
    )
    merged = max(1, 4096 // (values.channels * power_of_two(splits)))
    yield Launch(
        _merge_kernel,
        (blocks(len(queries.rows) * heads, merged),),
        partial=partial,
        sums=sums,
        rows=queries.rows,
        count=len(queries.rows),
        splits=splits,
        sinks=op.sinks,
        out=view(op.out),
        lse=None if op.lse is None else View(op.lse, *op.lse.stride()),
        HEADS=heads,
        VALUES=values,
        HADAMARD=layout.hadamard_block,
        ROWS=merged,
        SPLITS=power_of_two(splits),
    )


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """total + a @ b. Tensor cores want 64 rows but only 8 columns, so a short `a` is multiplied transposed."""
    if a.shape[0] < 64:
        b = b.trans()
        if ELEMENT == INT8 or ELEMENT == INT4:
            RUNS: tl.constexpr = 2 if ELEMENT == INT4 else 1
            a, b = by_pairs(a, RUNS, 2), by_pairs(b, RUNS, 2)
        total = tl.dot(b, a.trans(), total.trans()).trans()
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _load_queries(queries: View, row: tl.tensor, head: tl.tensor, real: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, PART.channels)[None, :]
    pointers = queries.data + (row * queries.row + head * queries.head)[:, None] + channel
    return tl.load(pointers, real[:, None] & (channel < PART.dim), 0.0)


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
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row, real = (tl.load(segment + 4) + token).to(tl.int64), token < count

    # Each query is brought into f16's range by a power of two, and its scores are scaled back in float32.
    q = _load_queries(queries, row, head, real, KEYS)
    peak = tl.max(tl.abs(q), 1)
    latent_q = None
    if latent_queries is not None:
        latent_q = _load_queries(latent_queries, row, head, real, VALUES)
        peak = tl.maximum(peak, tl.max(tl.abs(latent_q), 1))
    up, down = f16_range(peak)
    q = (q * up[:, None]).to(tl.float16)
    if latent_queries is not None:
        latent_q = (latent_q * up[:, None]).to(tl.float16)
    slope, mask_rows, mask_step = None, None, None
    if slopes is not None:
        slope = tl.load(slopes + head)
    if mask is not None:
        mask_rows, mask_step = mask.data + row * mask.row + head * mask.head, mask.key

    # Row r sees keys since[r] to until[r] - 1.
    position, since, page = first + token, None, 0
    until = tl.minimum(
        position + 1 if CAUSAL else position + NO_WINDOW if window is None else position + window, length
    )
    if window is not None:
        since, page = position - window + 1, tl.maximum(first - window + 1, 0) // PAGE
    sight = (position, until, real, length)
    end = (tl.max(tl.where(real, until, 0), 0) + PAGE - 1) // PAGE
    share = (tl.maximum(end - page, 0) + splits - 1) // splits
    page += split * share
    end = tl.minimum(page + share, end)
    state = (
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.full([ROWS], 0.0, tl.float32),
        tl.full([ROWS, VALUES.channels], 0.0, tl.float32),
    )
    factor = down * scale
    open_data = open_pages.data + kv_head * open_pages.head
    # fmt: off
    if packed_pages is None:
        state = _attend_run(
            state, open_data, open_pages.row, open_table + table, page, end,
            q, latent_q, factor, sight, since, softcap, slope, mask_rows, mask_step, KEYS, VALUES, STAGES,
        )
    else:
        # A branch on each page's form would keep loads from running ahead, so pages are taken in runs of one form.
        while page < end:
            near = page + tl.arange(0, LOOK_AHEAD)
            packed = tl.load(packed_table + table + near, near < end, -1) >= 0
            if CAUSAL:
                packed &= tl.load(open_table + table + near, (near < end) & (near == first // PAGE), -1) < 0
            limit = tl.minimum(page + LOOK_AHEAD, end)
            stop = tl.min(tl.where(packed, limit, tl.minimum(near, limit)), 0)
            if stop > page:
                state = _attend_run(
                    state, packed_pages.data + kv_head * packed_pages.head, packed_pages.row, packed_table + table,
                    page, stop, q, latent_q, factor, sight, since, softcap, slope, mask_rows, mask_step,
                    PACKED_KEYS, PACKED_VALUES, STAGES,
                )
            else:
                stop = tl.min(tl.where(packed, near, limit), 0)
                state = _attend_run(  # open pages are few, and buffers for them would halve the programs that fit
                    state, open_data, open_pages.row, open_table + table, page, stop,
                    q, latent_q, factor, sight, since, softcap, slope, mask_rows, mask_step, KEYS, VALUES, 1,
                )
            page = stop
    # fmt: on

    best, total, out = state
    target = ((tl.load(segment + 5) + token).to(tl.int64) * (tl.num_programs(1) * GROUP) + head) * splits + split
    tl.store(sums + 2 * target, best, real)
    tl.store(sums + 2 * target + 1, total, real)
    tl.store(partial + target[:, None] * VALUES.channels + tl.arange(0, VALUES.channels)[None, :], out, real[:, None])


@triton.jit
def _attend_run(
    state: tl.tuple,
    pages: tl.tensor,
    slot_bytes: tl.tensor,
    table: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    q: tl.tensor,
    latent_q: tl.tensor,
    factor: tl.tensor,
    sight: tl.tuple,
    since: tl.tensor,
    softcap: tl.tensor,
    slope: tl.tensor,
    mask_rows: tl.tensor,
    mask_step: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Fold pages of one form into the running softmax: each row's best score, sum of weights and sum of values."""
    best, total, out = state
    position, until, real, length = sight
    HALVED: tl.constexpr = 0 if KEYS.element == F16 else 1  # `read` halves packed pages
    factor *= 1 + HALVED
    for page in tl.range(begin, end, num_stages=STAGES):
        data, start = pages + tl.load(table + page).to(tl.int64) * slot_bytes, page * PAGE
        values = read(data, VALUES, length - start)
        scores = tl.full([q.shape[0], PAGE], 0.0, tl.float32)
        scores = _product(q, read(data, KEYS, length - start), scores, KEYS.element)
        if latent_q is not None:
            scores = _product(latent_q, values, scores, VALUES.element)
            values = values.trans()
        scores *= factor[:, None]

        offset = tl.arange(0, PAGE)[None, :]
        key = start + offset
        if softcap is not None:
            scores = softcap - 2 * softcap / (1 + tl.exp(tl.minimum(2 * scores / softcap, 80.0)))
        if slope is not None:
            scores += slope[:, None] * (key - position[:, None])
        if mask_rows is not None:
            given = tl.load(mask_rows[:, None] + key.to(tl.int64) * mask_step, real[:, None] & (key < length), 0)
            if mask_rows.dtype.element_ty.is_floating():
                scores += given
            else:
                scores = tl.where(given != 0, scores, float("-inf"))
        visible = offset < (until - start)[:, None]
        if since is not None:
            visible &= offset >= (since - start)[:, None]
        scores = tl.where(visible, scores, float("-inf"))

        previous = best
        best = tl.maximum(best, tl.max(scores, 1))
        base = tl.where(best == float("-inf"), 0.0, best)
        weights = tl.exp2((scores - base[:, None]) * LOG2_E + (LIFT + HALVED))
        kept = tl.exp(previous - base)
        total = total * kept + tl.sum(weights, 1) * (1 / (1 + HALVED))
        out = _product(weights.to(tl.float16), values, out * kept[:, None], VALUES.element if latent_q is None else F16)
    return best, total, out


@triton.jit(do_not_specialize=["count", "splits"])
def _merge_kernel(
    partial: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    sinks: tl.tensor,
    out: View,
    lse: View,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    HADAMARD: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Join each (query, head)'s splits and its sink, and undo the rotation of the values."""
    pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, head = tl.load(rows + pair // HEADS, pair // HEADS < count, -1).to(tl.int64), pair % HEADS
    split, channel = tl.arange(0, SPLITS)[None, :], tl.arange(0, VALUES.channels)[None, :]
    source, present = pair[:, None] * splits + split, (row >= 0)[:, None] & (split < splits)
    bests = tl.load(sums + 2 * source, present, float("-inf"))
    best = tl.max(bests, 1)
    if sinks is not None:
        sink = tl.load(sinks + head)
        best = tl.maximum(best, sink)
    base = tl.where(best == float("-inf"), 0.0, best)
    shares = tl.exp(bests - base[:, None]) * 2.0**-LIFT
    total = tl.sum(shares * tl.load(sums + 2 * source + 1, present, 0.0), 1)
    if sinks is not None:
        total += tl.exp(sink - base)
    total = tl.where(total == 0, 1.0, total)  # a row that sees no key
    values = tl.load(partial + source[:, :, None] * VALUES.channels + channel[:, None, :], present[:, :, None], 0.0)
    merged = hadamard(tl.sum(values * shares[:, :, None], 1) / total[:, None], HADAMARD)
    target = out.data + (row * out.row + head * out.head)[:, None] + channel
    tl.store(target, merged, (row >= 0)[:, None] & (channel < VALUES.dim))
    if lse is not None:
        tl.store(lse.data + row * lse.row + head * lse.head, best + tl.log(total), row >= 0)
