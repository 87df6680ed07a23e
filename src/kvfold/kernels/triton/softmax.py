"""Attention's inner loop: a running softmax over a run of pages, with f16 operands and float32 sums."""

# ruff: noqa: SIM109  (Triton has no `in`)

import triton
import triton.language as tl

from kvfold.kernels.triton.codes import F16, INT2, INT4, INT8, PAGE, by_pairs, f16_range
from kvfold.kernels.triton.sections import read

LOG2_E = tl.constexpr(1.4426950408889634)
LIFT = tl.constexpr(13)  # weights are held times 2**LIFT, so that f16 doesn't flush a long tail of small ones
WIDE = tl.constexpr(128)  # rows that fill eight warps' matrix units. Fewer are multiplied transposed, as columns.


@triton.jit
def _in_code_order(x: tl.tensor, ROWS: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    """Reorder either operand's depths, where a tile of ROWS rows takes integer codes from registers."""
    if ROWS < WIDE and (ELEMENT == INT8 or ELEMENT == INT4 or ELEMENT == INT2):
        x = by_pairs(x, 4 if ELEMENT == INT2 else 2 if ELEMENT == INT4 else 1, 2)
    return x


@triton.jit
def _operand(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """float32 [rows, depth] -> the left side of `_product`. Triton 3.6 fails if the reordering comes last."""
    return _in_code_order(x, x.shape[0], ELEMENT).to(tl.float16)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """total + a @ b, for a slab `b` of a page."""
    if a.shape[0] < WIDE:
        total = tl.dot(_in_code_order(b.trans(), a.shape[0], ELEMENT), a.trans(), total.trans()).trans()
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _load(queries: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    channel = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(queries[:, None] + channel, channel < DIM, 0.0)


@triton.jit
def query_range(queries: tl.tensor, latent_queries: tl.tensor, KEYS: tl.constexpr, VALUES: tl.constexpr) -> tl.tuple:
    """For each row, the power of two that brings it into f16's range, and the one that brings its scores back."""
    peak = tl.max(tl.abs(_load(queries, 0, KEYS.channels, KEYS.dim)), 1)
    if latent_queries is not None:
        peak = tl.maximum(peak, tl.max(tl.abs(_load(latent_queries, 0, VALUES.channels, VALUES.dim)), 1))
    return f16_range(peak)


@triton.jit
def _slabs(queries: tl.tensor, up: tl.tensor, SECTION: tl.constexpr) -> tl.tuple:
    slabs: tl.tuple = ()
    for slab in tl.static_range(tl.constexpr(SECTION.slabs)):
        slabs += (
            _operand(_load(queries, slab * SECTION.slab, SECTION.slab, SECTION.dim) * up[:, None], SECTION.element),
        )
    return slabs


@triton.jit
def query_slabs(
    queries: tl.tensor, latent_queries: tl.tensor, up: tl.tensor, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> tl.tuple:
    """Queries as pages of one form take them: a slab for each of the keys', and then for each of a latent's."""
    slabs = _slabs(queries, up, KEYS)
    if latent_queries is not None:
        slabs += _slabs(latent_queries, up, VALUES)
    return slabs


@triton.jit
def attend_run(
    state: tl.tuple,
    pages: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    q: tl.tuple,
    rows: tl.tuple,
    since: tl.tensor,
    softcap: tl.tensor,
    slope: tl.tensor,
    mask_rows: tl.tensor,
    mask_step: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Fold pages of one form into `state`: each row's best score, sum of weights, and slabs of summed values."""
    best, total, out = state
    slots, slot_bytes, table = pages
    factor, position, until, length = rows
    HALVED: tl.constexpr = 0 if KEYS.element == F16 else 1  # `read` halves packed pages
    LATENT: tl.constexpr = VALUES.per_channel
    SUMMED: tl.constexpr = F16 if LATENT else VALUES.element  # a latent's words don't run over tokens
    for page in tl.range(begin, end, num_stages=STAGES):
        data, start = slots + tl.load(table + page).to(tl.int64) * slot_bytes, page * PAGE
        scores = tl.full([best.shape[0], PAGE], 0.0, tl.float32)
        for slab in tl.static_range(tl.constexpr(KEYS.slabs)):
            scores = _product(q[slab], read(data, KEYS, slab, length - start), scores, KEYS.element)
        if LATENT:
            for slab in tl.static_range(tl.constexpr(VALUES.slabs)):
                latents = read(data, VALUES, slab, length - start)
                scores = _product(q[KEYS.slabs + slab], latents, scores, VALUES.element)
        # `factor` is for halved pages. One for each form would hold up to 16 more registers through the other's loop.
        scores = (scores if HALVED else scores * 0.5) * factor

        offset = tl.arange(0, PAGE)[None, :]
        if softcap is not None:
            scores = softcap - 2 * softcap / (1 + tl.exp(tl.minimum(2 * scores / softcap, 80.0)))
        if slope is not None:
            scores += slope[:, None] * (offset - (position - start)[:, None])
        if mask_rows is not None:
            given = tl.load(mask_rows[:, None] + (offset + start).to(tl.int64) * mask_step, offset < length - start, 0)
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
        rounded = _operand(weights, SUMMED)
        summed: tl.tuple = ()
        for slab in tl.static_range(tl.constexpr(VALUES.slabs)):
            values = read(data, VALUES, slab, length - start)
            if LATENT:
                values = values.trans()
            summed += (_product(rounded, values, out[slab] * kept[:, None], SUMMED),)
        out = summed
    return best, total, out
