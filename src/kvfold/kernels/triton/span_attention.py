"""An encoder's attention. A tile of queries reads every key that any of them sees, and masks the rest."""

import triton
import triton.language as tl

from kvfold.kernels.instructions import SpanAttend
from kvfold.kernels.triton.launch import Launch, View, blocks, power_of_two, view
from kvfold.kernels.triton.staging import Step

_TILE = 16  # 32 would spill registers


def span_attend(op: SpanAttend, step: Step) -> Launch:
    _, heads, dim = op.queries.shape
    return Launch(
        _span_kernel,
        (blocks(step.rows, _TILE), heads),
        live=step.live,
        queries=view(op.queries),
        keys=view(op.keys),
        values=view(op.values),
        spans=view(op.spans),
        out=view(op.out),
        scale=float(op.scale),
        DIM=dim,
        CHANNELS=max(16, power_of_two(dim)),
        TILE=_TILE,
    )


@triton.jit
def _span_kernel(
    live: tl.tensor,
    queries: View,
    keys: View,
    values: View,
    spans: View,
    out: View,
    scale: tl.tensor,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The host can't check spans without waiting for the device, so they are cut to the step's rows."""
    rows, head, channel = tl.load(live), tl.program_id(1), tl.arange(0, CHANNELS)[None, :]
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    real = row < rows
    begin = tl.where(real, tl.maximum(tl.load(spans.data + row * spans.row, real, 0), 0), rows)
    end = tl.minimum(tl.load(spans.data + row * spans.row + 1, real, 0), rows)
    inside = real[:, None] & (channel < DIM)
    query = tl.load(queries.data + row[:, None] * queries.row + head * queries.head + channel, inside, 0.0) * scale

    peak, total = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    result = tl.zeros((TILE, CHANNELS), tl.float32)
    start, stop = tl.min(begin), tl.max(end)
    while start < stop:
        key = start + tl.arange(0, TILE).to(tl.int64)
        held = (key < stop)[:, None] & (channel < DIM)
        tile = tl.load(keys.data + key[:, None] * keys.row + head * keys.head + channel, held, 0.0)
        scores = tl.dot(query, tile.trans(), input_precision="tf32x3")
        scores = tl.where((key[None, :] >= begin[:, None]) & (key[None, :] < end[:, None]), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        tile = tl.load(values.data + key[:, None] * values.row + head * values.head + channel, held, 0.0)
        result = result * fade[:, None] + tl.dot(weights, tile, input_precision="tf32x3")
        peak, total = higher, total * fade + tl.sum(weights, 1)
        start += TILE
    result /= tl.where(real, total, 1.0)[:, None]
    tl.store(out.data + row[:, None] * out.row + head * out.head + channel, result, inside)
