"""The blocks that only encoders have."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.kernels import instructions as ins
from kvfold.models.compute.entries import Role
from kvfold.models.compute.recorder import Gain, Mode, Projection, Recorder
from kvfold.models.compute.rope import Rope


def spans(r: Recorder) -> Tensor:
    """The buffer that says which rows each row sees."""
    return r.buffer("spans", 2, dtype=torch.int32)


def attend(r: Recorder, qkv: Sequence[Tensor], scale: float, out: Tensor, reader: Projection) -> None:
    """If the linear that reads `out` has integer weights, it rounds that to 8 bits, so 16 are enough here."""
    (queries, keys, values), exact = qkv, any(part.format.floats is not None for part in reader.matrix.parts)
    r.add(ins.SpanAttend(queries=queries, keys=keys, values=values, out=out, spans=spans(r), scale=scale, exact=exact))


@dataclass(frozen=True)
class LayerNorm:
    module: str
    eps: float

    def record(self, r: Recorder, x: Tensor, out: Tensor | None = None) -> None:
        """In place, without `out`."""
        gain, bias = (r.floats(f"{self.module}.{part}", x.shape[1]) for part in ("weight", "bias"))
        r.add(ins.Norm(x=x[:, None], gain=gain, bias=bias, eps=self.eps, out=(x if out is None else out)[:, None]))


@dataclass(frozen=True)
class AxialRope:
    """Half of a head's pairs turn by a patch's y, and half by its x. Whoever runs the program fills in the angles."""

    dim: int
    theta: float
    by_halves: bool = False  # each half of a head turns as a head of its own, and x comes first

    def buffers(self, r: Recorder) -> list[Tensor]:
        return [r.buffer(f"axial {name}", self.dim // 2) for name in ("cos", "sin")]

    def turns(self, ys: NDArray[np.int64], xs: NDArray[np.int64]) -> list[NDArray[np.float32]]:
        frequencies = self.theta ** -(np.arange(self.dim // 4) / (self.dim // 4))
        angles = np.hstack([np.outer(axis, frequencies) for axis in ((xs, ys) if self.by_halves else (ys, xs))])
        return [function(angles).astype(np.float32) for function in (np.cos, np.sin)]

    def record(self, r: Recorder, x: Tensor) -> None:
        parts = (each.chunk(1 + self.by_halves, dim=-1) for each in (x, *self.buffers(r)))
        r.add(*(ins.ApplyRope(x=channels, cos=cos, sin=sin) for channels, cos, sin in zip(*parts, strict=True)))


@dataclass(frozen=True, kw_only=True)
class SpanAttention:
    heads: int
    head_dim: int
    qkv: tuple[str, ...]  # or one module that holds all three
    out: str
    bias: bool
    rope: Rope | AxialRope | None = None

    def record(self, r: Recorder, x: Tensor, norm: Gain | None, out: Tensor, mode: Mode) -> None:
        hidden, heads, dim = x.shape[1], self.heads, self.head_dim
        qkv, attended = r.buffer("qkv", 3 * heads, dim), r.buffer("attended", heads, dim)
        parts = [(heads * dim, role) for role in (Role.BULK, Role.KEY, Role.SENSITIVE)]
        r.linear(x, r.projections(self.qkv, hidden, parts, bias=self.bias), qkv, norm=norm)
        if isinstance(self.rope, AxialRope):
            self.rope.record(r, qkv[:, : 2 * heads])
        elif self.rope is not None:
            r.rotate(qkv[:, : 2 * heads], self.rope)
        reader = r.projection(self.out, heads * dim, (hidden, Role.BULK), bias=self.bias)
        attend(r, qkv.chunk(3, dim=1), dim**-0.5, attended, reader)
        r.linear(attended, [reader], out, mode)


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
        r.linear(inner, [r.projection(self.down, self.width, (out.shape[1], Role.BULK), bias=True)], out, mode)
