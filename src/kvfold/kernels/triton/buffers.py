"""Checks that an instruction's tensors agree with each other, made once when it is compiled."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Literal, get_args, get_origin

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.kernels import instructions as ins
from kvfold.kernels.weight import Weight

_INDICES = ("ids", "positions", "chosen", "input_order", "spans", "ahead")
_ANY = -1  # as the first axis of a tensor, it is a capacity

_Shapes = dict[str, tuple[int, ...]]


def capacity(instructions: Sequence[ins.Instruction], device: torch.device) -> int:
    """The most rows that every buffer can hold."""
    rows = sys.maxsize
    for op in instructions:
        try:
            shapes = _shapes(op)
        except (ValueError, IndexError) as error:
            raise KvfoldError(f"{type(op).__name__} has a tensor with the wrong number of axes") from error
        _check_choices(op)
        for name, shape in shapes.items():
            if (value := getattr(op, name)) is None:
                continue
            for each in value if isinstance(value, tuple) else (value,):
                _check(f"{type(op).__name__}.{name}", each, shape, device)
            if isinstance(value, Tensor) and shape[0] == _ANY:
                rows = min(rows, len(value))
    return rows


def _check_choices(op: ins.Instruction) -> None:
    """A kernel would take a name that it doesn't know for one that it does."""
    for field in fields(op):
        if get_origin(field.type) is Literal and (value := getattr(op, field.name)) not in get_args(field.type):
            raise KvfoldError(f"unknown {field.name} {value!r}: choose from {', '.join(get_args(field.type))}")


def _check(label: str, value: Tensor | Weight, shape: tuple[int, ...], device: torch.device) -> None:
    name = label.partition(".")[2]
    tensor = value if isinstance(value, Tensor) else value.data
    found = tuple(value.shape) if isinstance(value, Tensor) else (value.stack, value.rows, value.columns)
    if tensor.device != device:
        raise KvfoldError(f"{label} is on {tensor.device}, and the back end on {device}")
    if len(found) != len(shape):
        raise KvfoldError(f"{label} must have {len(shape)} axes, not {len(found)}")
    for axis, (size, has) in enumerate(zip(shape, found, strict=True)):
        if size not in (_ANY, has):
            raise KvfoldError(f"{label} has shape {list(found)}, but axis {axis} must be {size}")
    if isinstance(value, Weight):
        return
    dtype = (
        torch.int32
        if name in _INDICES
        else torch.bool
        if name == "mask" and value.dtype == torch.bool
        else torch.float32
    )
    if value.dtype != dtype:
        raise KvfoldError(f"{label} must be {dtype}, not {value.dtype}".replace("torch.", ""))
    if value.stride(-1) != 1 and value.shape[-1] > 1 and name not in ("mask", "lse"):
        raise KvfoldError(f"{label}'s last axis must be contiguous")


def _shapes(op: ins.Instruction) -> _Shapes:
    match op:
        case ins.Embed():
            return {"table": (1, _ANY, _ANY), "ids": (_ANY,), "out": (_ANY, op.table.columns)}
        case ins.Norm():
            _, heads, dim = op.x.shape
            return {"x": (_ANY, heads, dim), "out": (_ANY, heads, dim), "gain": (dim,), "bias": (dim,)}
        case ins.Elementwise():
            _, heads, dim = op.out.shape
            rows_of = dict.fromkeys(("out", "factor", "term"), (_ANY, heads, dim))
            return {**rows_of, "x": (_ANY, heads, 1 if op.x.shape[2] == 1 else dim)}
        case ins.Linear():
            kinds, height = {(w.format, w.rows) for w in op.weights}, sum(w.rows for w in op.weights)
            if op.mode == "gated" and (len(op.weights), len(kinds)) != (2, 1):
                raise KvfoldError("a gated Linear takes two weights of one shape and format")
            columns, width = op.weights[0].columns, height // 2 if op.mode == "gated" else height
            vectors = {"bias": (height,)} | dict.fromkeys(("norm_gain", "input_scale", "input_order"), (columns,))
            return {"x": (_ANY, columns), "weights": (1, _ANY, columns), "out": (_ANY, width), **vectors}
        case ins.HeadLinear():
            stack, rows, columns = op.weight.stack, op.weight.rows, op.weight.columns
            return {"weight": (stack, rows, columns), "x": (_ANY, stack, columns), "out": (_ANY, stack, rows)}
        case ins.Angles():
            (pairs,) = op.frequencies.shape
            if op.period < 1:
                raise KvfoldError(f"period must be positive, not {op.period}")
            return {"positions": (_ANY,), "frequencies": (pairs,), "cos": (_ANY, pairs), "sin": (_ANY, pairs)}
        case ins.ApplyRope():
            _, pairs = op.cos.shape
            return {"x": (_ANY, _ANY, 2 * pairs), "cos": (_ANY, pairs), "sin": (_ANY, pairs)}
        case ins.Append():
            return {"keys": (_ANY, _ANY, _ANY), "values": (_ANY, _ANY, _ANY)}
        case ins.Seal():
            return {}
        case ins.Attend():
            (_, heads, _), (_, _, dim) = op.queries.shape, op.out.shape
            shapes: _Shapes = {"slopes": (heads,), "sinks": (heads,), "lse": (_ANY, heads), "ahead": (_ANY,)}
            shapes |= dict.fromkeys(("queries", "mask"), (_ANY, heads, _ANY))
            return shapes | dict.fromkeys(("out", "latent_queries"), (_ANY, heads, dim))
        case ins.SpanAttend():
            _, heads, dim = op.queries.shape
            return {**dict.fromkeys(("queries", "keys", "values", "out"), (_ANY, heads, dim)), "spans": (_ANY, 2)}
        case ins.Route():
            (_, experts), (_, k) = op.logits.shape, op.chosen.shape
            size, rest = divmod(experts, max(op.groups, 1))
            if rest or not (
                0 < op.top_groups <= op.groups and 0 < op.group_experts <= size and 0 < k <= op.top_groups * size
            ):
                raise KvfoldError(f"cannot choose {k} of {experts} experts from {op.top_groups} of {op.groups} groups")
            vectors = {"bias": (experts,), "expert_scales": (experts,)}
            return {**vectors, "logits": (_ANY, experts), "chosen": (_ANY, k), "shares": (_ANY, k)}
        case ins.Experts():
            stack, inner, hidden, (_, k) = op.gate.stack, op.gate.rows, op.gate.columns, op.chosen.shape
            if op.activation == "clamped" and not op.limit > 0:
                raise KvfoldError(f"limit must be positive, not {op.limit}")
            shapes = {"gate": (stack, inner, hidden), "up": (stack, inner, hidden), "down": (stack, hidden, inner)}
            shapes |= {"gate_up_bias": (stack, 2 * inner), "down_bias": (stack, hidden)}
            return shapes | {"x": (_ANY, hidden), "out": (_ANY, hidden), "chosen": (_ANY, k), "shares": (_ANY, k)}
        case ins.Convolve():
            size, channels = op.taps.shape
            if not size * channels:
                raise KvfoldError("Convolve.taps has an empty axis")
            return {"taps": (size, channels), "bias": (channels,), "x": (_ANY, channels), "out": (_ANY, channels)}
        case ins.DeltaRule():
            (_, key_heads, key_dim), (_, heads, value_dim) = op.keys.shape, op.values.shape
            if not key_heads or heads % key_heads:
                raise KvfoldError(f"DeltaRule.values has {heads} heads, not a multiple of the {key_heads} key heads")
            return {
                **dict.fromkeys(("queries", "keys"), (_ANY, key_heads, key_dim)),
                **dict.fromkeys(("values", "out"), (_ANY, heads, value_dim)),
                **dict.fromkeys(("decays", "strengths"), (_ANY, heads)),
                **dict.fromkeys(("log_rate", "decay_bias"), (heads,)),
            }
