"""The blocks that only encoders have."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.kernels import instructions as ins
from kvfold.models.compute.entries import Role
from kvfold.models.compute.recorder import Gain, Mode, Recorder
from kvfold.models.compute.rope import Rope


def spans(r: Recorder) -> Tensor:
    """The buffer that says which rows each row sees."""
    return r.buffer("spans", 2, dtype=torch.int32)


@dataclass(frozen=True)
class LayerNorm:
    module: str
    eps: float

    def record(self, r: Recorder, x: Tensor) -> None:
        gain, bias = (r.floats(f"{self.module}.{part}", x.shape[1]) for part in ("weight", "bias"))
        r.add(ins.Norm(x=x[:, None], gain=gain, bias=bias, eps=self.eps, out=x[:, None]))


@dataclass(frozen=True, kw_only=True)
class SpanAttention:
    heads: int
    head_dim: int
    qkv: tuple[str, ...]  # or one module that holds all three
    out: str
    bias: bool
    rope: Rope | None = None

    def record(self, r: Recorder, x: Tensor, norm: Gain | None, out: Tensor, mode: Mode) -> None:
        hidden, heads, dim = x.shape[1], self.heads, self.head_dim
        qkv, attended = r.buffer("qkv", 3 * heads, dim), r.buffer("attended", heads, dim)
        parts = [(heads * dim, role) for role in (Role.BULK, Role.KEY, Role.SENSITIVE)]
        r.linear(x, r.projections(self.qkv, hidden, parts, bias=self.bias), qkv, norm=norm)
        if self.rope is not None:
            r.rotate(qkv[:, : 2 * heads], self.rope)
        queries, keys, values = qkv.chunk(3, dim=1)
        r.add(ins.SpanAttend(queries=queries, keys=keys, values=values, out=attended, spans=spans(r), scale=dim**-0.5))
        r.linear(attended, [r.projection(self.out, heads * dim, (hidden, Role.BULK), bias=self.bias)], out, mode)


@dataclass(frozen=True, kw_only=True)
class UngatedMlp:
    width: int
    function: ins.Function
    up: str
    down: str

    def record(self, r: Recorder, x: Tensor, norm: Gain | None, out: Tensor, mode: Mode) -> None:
        hidden, inner = x.shape[1], r.buffer("inner", self.width)
        up = r.projection(self.up, hidden, (self.width, Role.BULK), bias=True)
        r.linear(x, [up], inner, norm=norm, function=self.function)
        r.linear(inner, [r.projection(self.down, self.width, (hidden, Role.BULK), bias=True)], out, mode)
