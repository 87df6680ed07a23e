"""RoPE and the cache write, apart or in one kernel."""

from dataclasses import dataclass

import triton
import triton.language as tl

from kvfold.kernels.instructions import Append, ApplyRope
from kvfold.kernels.triton.codes import PAGE, hadamard, saturate
from kvfold.kernels.triton.launch import Launch, View, blocks, power_of_two, rows_at_once, view
from kvfold.kernels.triton.sections import layer_view, tile
from kvfold.kernels.triton.staging import Step


@dataclass(frozen=True, eq=False)
class RopeAppend:
    """An `ApplyRope` whose last heads are the keys of the `Append` that follows it."""

    rope: ApplyRope
    append: Append


def can_fuse(rope: ApplyRope, append: Append) -> bool:
    x, keys = rope.x, append.keys
    tail = x[:, x.shape[1] - keys.shape[1] :]
    same = (tail.data_ptr(), tail.shape[1:], tail.stride()) == (keys.data_ptr(), keys.shape[1:], keys.stride())
    return same and not x.data_ptr() <= append.values.data_ptr() <= x[:1, -1:, -1:].data_ptr()


def rope(op: ApplyRope, step: Step) -> Launch:
    _, heads, dim = op.x.shape
    rows = rows_at_once(dim)
    grid = (blocks(step.rows * heads, rows),)
    return Launch(_rope_kernel, grid, live=step.live, **_rotation(op), HEADS=heads, ROWS=rows)


def append(op: Append, step: Step, rope: ApplyRope | None = None) -> Launch:
    batch = step.paged(op.group)
    keys, values = map(tile, batch.pages.layout.open_sections)
    rows = min(rows_at_once(max(keys.channels, values.channels)), 64)
    heads = (op.keys if rope is None else rope.x).shape[1]
    return Launch(
        _append_kernel,
        (blocks(step.rows, rows), heads),
        live=step.live,
        **(
            dict.fromkeys(("x", "cos", "sin", "PAIRS", "TILE_PAIRS", "INTERLEAVED"))
            if rope is None
            else _rotation(rope)
        ),
        keys=view(op.keys),
        values=view(op.values),
        slots=batch.slots,
        pages=layer_view(batch.pages.open, op.layer),
        QUERY_HEADS=heads - op.keys.shape[1],
        KEYS=keys,
        VALUES=values,
        HADAMARD=batch.pages.layout.hadamard_block,
        ROWS=rows,
    )


def _rotation(op: ApplyRope) -> dict[str, object]:
    pairs = op.cos.shape[1]
    buffers = {"x": view(op.x), "cos": view(op.cos), "sin": view(op.sin)}
    return buffers | {"PAIRS": pairs, "TILE_PAIRS": power_of_two(pairs), "INTERLEAVED": op.interleaved}


@triton.jit
def _rotate(
    x: View, cos: View, sin: View, token: tl.tensor, head: tl.tensor, real: tl.tensor,
    PAIRS: tl.constexpr, TILE_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Rotate [rows, 1] tokens in place. Returns each half of the pairs, with its channels."""
    pair = tl.arange(0, TILE_PAIRS)[None, :]
    first = 2 * pair if INTERLEAVED else pair
    second = first + (1 if INTERLEAVED else PAIRS)
    data, inside = x.data + token * x.row + head * x.head, real & (pair < PAIRS)
    a, b = tl.load(data + first, inside, 0.0), tl.load(data + second, inside, 0.0)
    c, s = (
        tl.load(cos.data + token * cos.row + pair, inside, 0.0),
        tl.load(sin.data + token * sin.row + pair, inside, 0.0),
    )
    a, b = a * c - b * s, b * c + a * s
    tl.debug_barrier()  # the compiler may have several threads load a number that one of them overwrites
    tl.store(data + first, a, inside)
    tl.store(data + second, b, inside)
    return a, first, b, second


@triton.jit
def _rope_kernel(
    live: tl.tensor,
    x: View,
    cos: View,
    sin: View,
    PAIRS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    _rotate(x, cos, sin, index // HEADS, index % HEADS, index // HEADS < tl.load(live), PAIRS, TILE_PAIRS, INTERLEAVED)


@triton.jit
def _write(
    page: tl.tensor, offset: tl.tensor, channel: tl.tensor, numbers: tl.tensor, mask: tl.tensor, SECTION: tl.constexpr
) -> None:
    index = channel * PAGE + offset if SECTION.per_channel else offset * SECTION.lanes + channel
    tl.store((page + SECTION.start).to(tl.pointer_type(tl.float16)) + index, saturate(numbers).to(tl.float16), mask)


@triton.jit
def _append_kernel(
    live: tl.tensor,
    x: View,
    cos: View,
    sin: View,
    PAIRS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    keys: View,
    values: View,
    slots: tl.tensor,
    pages: View,
    QUERY_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HADAMARD: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `x`, the first QUERY_HEADS heads are only rotated, and the others are rotated on their way to the page."""
    token, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1).to(tl.int64)
    real = token < tl.load(live)
    if x is not None:
        a, first, b, second = _rotate(x, cos, sin, token, head, real, PAIRS, TILE_PAIRS, INTERLEAVED)
    head -= QUERY_HEADS
    if head >= 0:
        slot = tl.load(slots + token, real, -1)
        page, offset, kept = (
            pages.data + (slot // PAGE).to(tl.int64) * pages.row + head * pages.head,
            slot % PAGE,
            slot >= 0,
        )
        channel = tl.arange(0, KEYS.channels)[None, :]
        if x is None:
            numbers = tl.load(
                keys.data + token * keys.row + head * keys.head + channel, kept & (channel < KEYS.dim), 0.0
            )
            _write(page, offset, channel, numbers, kept & (channel < KEYS.padded_dim), KEYS)
        else:
            inside = kept & (tl.arange(0, TILE_PAIRS)[None, :] < PAIRS)
            _write(page, offset, first, a, inside, KEYS)
            _write(page, offset, second, b, inside, KEYS)
            if KEYS.dim < KEYS.padded_dim:
                zeros = tl.full([ROWS, KEYS.channels], 0.0, tl.float32)
                _write(page, offset, channel, zeros, kept & (channel >= KEYS.dim) & (channel < KEYS.padded_dim), KEYS)
        channel = tl.arange(0, VALUES.channels)[None, :]
        source = values.data + token * values.row + head * values.head + channel
        numbers = hadamard(saturate(tl.load(source, kept & (channel < VALUES.dim), 0.0)), HADAMARD)
        _write(
            page,
            offset,
            channel,
            numbers,
            kept & (channel < VALUES.padded_dim),
            VALUES,
        )
