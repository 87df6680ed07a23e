"""The end of attention: joining the splits of the pages."""

import triton
import triton.language as tl
from torch import Tensor

from kvfold.formats.layout import PageLayout
from kvfold.kernels.instructions import Attend
from kvfold.kernels.triton.codes import hadamard
from kvfold.kernels.triton.launch import Launch, View, blocks, power_of_two, view
from kvfold.kernels.triton.sections import tile
from kvfold.kernels.triton.softmax import LIFT


def merge(op: Attend, layout: PageLayout, rows: Tensor, partial: Tensor, sums: Tensor) -> Launch:
    """`partial` is [queries, heads, splits, channels], and `sums` has each split's best score and sum of weights."""
    count, heads, splits, channels = partial.shape
    floats = channels * power_of_two(splits)
    pairs = max(1, 4096 // floats)
    return Launch(
        _merge_kernel,
        (blocks(count * heads, pairs),),
        partial=partial,
        sums=sums,
        rows=rows,
        count=count,
        splits=splits,
        sinks=op.sinks,
        out=view(op.out),
        lse=None if op.lse is None else View(op.lse, *op.lse.stride()),
        HEADS=heads,
        VALUES=tile(layout.open_sections[1]),
        HADAMARD=layout.hadamard_block,
        ROWS=pairs,
        SPLITS=power_of_two(splits),
        num_warps=4 if floats <= 8192 else 8,
    )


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
    written = present[:, :, None] & (channel[:, None, :] < VALUES.padded_dim)
    values = tl.load(partial + source[:, :, None] * VALUES.channels + channel[:, None, :], written, 0.0)
    merged = hadamard(tl.sum(values * shares[:, :, None], 1) / total[:, None], HADAMARD)
    target = out.data + (row * out.row + head * out.head)[:, None] + channel
    tl.store(target, merged, (row >= 0)[:, None] & (channel < VALUES.dim))
    if lse is not None:
        tl.store(lse.data + row * lse.row + head * lse.head, best + tl.log(total), row >= 0)
