"""Instructions that treat each row alone: the embedding, norms, elementwise functions and RoPE's angles."""

import triton
import triton.language as tl

from kvfold.kernels.instructions import Angles, Elementwise, Embed, Norm
from kvfold.kernels.triton.functions import apply
from kvfold.kernels.triton.launch import Launch, View, blocks, fit, power_of_two, rows_at_once, view
from kvfold.kernels.triton.staging import Step
from kvfold.kernels.triton.weights import load_tile, weight_format


def embed(op: Embed, step: Step) -> Launch:
    depth = fit(op.table.columns, 32, 1024)
    rows = rows_at_once(depth)
    return Launch(
        _embed_kernel,
        (blocks(step.rows, rows), blocks(op.table.columns, depth)),
        live=step.live,
        table=op.table.data,
        height=op.table.rows,
        ids=op.ids,
        out=view(op.out),
        W=weight_format(op.table),
        ROWS=rows,
        DEPTH=depth,
    )


def norm(op: Norm, step: Step) -> Launch:
    _, heads, dim = op.x.shape
    rows = rows_at_once(dim)
    return Launch(
        _norm_kernel,
        (blocks(step.rows * heads, rows),),
        live=step.live,
        x=view(op.x),
        gain=op.gain,
        bias=op.bias,
        eps=float(op.eps),
        out=view(op.out),
        HEADS=heads,
        DIM=dim,
        ROWS=rows,
        CHANNELS=power_of_two(dim),
    )


def elementwise(op: Elementwise, step: Step) -> Launch:
    _, heads, dim = op.out.shape
    span = fit(dim, 1, 2048)
    rows = rows_at_once(span)
    return Launch(
        _elementwise_kernel,
        (blocks(step.rows * heads, rows), blocks(dim, span)),
        live=step.live,
        x=view(op.x),
        x_scale=float(op.x_scale),
        factor=None if op.factor is None else view(op.factor),
        term=None if op.term is None else view(op.term),
        scale=float(op.scale),
        bounds=None if op.bounds is None else tuple(map(float, op.bounds)),
        out=view(op.out),
        FUNCTION=op.function,
        X_STEP=int(op.x.shape[2] == dim),
        HEADS=heads,
        DIM=dim,
        ROWS=rows,
        SPAN=span,
    )


def angles(op: Angles, step: Step) -> Launch:
    pairs = len(op.frequencies)
    rows = rows_at_once(4 * pairs)  # an exact sine is long code, and is repeated for each of a thread's elements
    return Launch(
        _angles_kernel,
        (blocks(step.rows, rows),),
        live=step.live,
        positions=op.positions,
        frequencies=op.frequencies,
        gain=float(op.gain),
        growth=float(op.growth),
        period=op.period,
        cos=view(op.cos),
        sin=view(op.sin),
        PAIRS=pairs,
        ROWS=rows,
        CHANNELS=power_of_two(pairs),
    )


@triton.jit
def _embed_kernel(
    live: tl.tensor,
    table: tl.tensor,
    height: tl.tensor,
    ids: tl.tensor,
    out: View,
    W: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The host can't check ids without waiting for the device, so one that is out of range gives a row of NaN."""
    token, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH
    real = token < tl.load(live)
    row = tl.load(ids + token, real, 0).to(tl.int64)
    known = (row >= 0) & (row < height)
    row = tl.where(known, row, 0)
    levels, scales = load_tile(table, height, row, start, W, DEPTH, tl.float32)
    numbers = (levels * scales[:, :, None]).reshape(ROWS, DEPTH)
    column = start + tl.arange(0, DEPTH)[None, :]
    numbers = tl.where(known[:, None], numbers, float("nan"))
    tl.store(out.data + token[:, None] * out.row + column, numbers, real[:, None] & (column < W.columns))


@triton.jit
def _norm_kernel(
    live: tl.tensor,
    x: View,
    gain: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    out: View,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pair, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, CHANNELS)[None, :]
    token, head = pair // HEADS, pair % HEADS
    real = token < tl.load(live)
    inside = real & (channel < DIM)
    values = tl.load(x.data + token * x.row + head * x.head + channel, inside, 0.0)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / DIM, 0.0)
    factor = tl.rsqrt(tl.where(real, tl.sum(values * values, 1)[:, None] / DIM + eps, 1.0))
    values = values * factor * tl.load(gain + channel, channel < DIM, 0.0)
    if bias is not None:
        values += tl.load(bias + channel, channel < DIM, 0.0)
    tl.store(out.data + token * out.row + head * out.head + channel, values, inside)


@triton.jit
def _elementwise_kernel(
    live: tl.tensor,
    x: View,
    x_scale: tl.tensor,
    factor: View,
    term: View,
    scale: tl.tensor,
    bounds: tl.tuple,
    out: View,
    FUNCTION: tl.constexpr,
    X_STEP: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, channel = pair // HEADS, pair % HEADS, tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    inside = (token < tl.load(live)) & (channel < DIM)
    y = apply(tl.load(x.data + token * x.row + head * x.head + channel * X_STEP, inside, 0.0) * x_scale, FUNCTION)
    if factor is not None:
        y *= tl.load(factor.data + token * factor.row + head * factor.head + channel, inside, 0.0)
    if term is not None:
        y += tl.load(term.data + token * term.row + head * term.head + channel, inside, 0.0)
    y *= scale
    if bounds is not None:
        y = tl.clamp(y, bounds[0], bounds[1], tl.PropagateNan.ALL)
    tl.store(out.data + token * out.row + head * out.head + channel, y, inside)


@triton.jit
def _angles_kernel(
    live: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    gain: tl.tensor,
    growth: tl.tensor,
    period: tl.tensor,
    cos: View,
    sin: View,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    token, pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, CHANNELS)[None, :]
    real = token < tl.load(live)
    position = tl.load(positions + token, real, 0)
    angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    grown = gain * (1 + growth * tl.log(1 + (tl.maximum(position, 0) // period).to(tl.float32)))
    tl.store(cos.data + token * cos.row + pair, tl.cos(angle) * grown, real & (pair < PAIRS))
    tl.store(sin.data + token * sin.row + pair, tl.sin(angle) * grown, real & (pair < PAIRS))
