"""The blocks that only vision towers have."""

from dataclasses import dataclass

from torch import Tensor

from kvfold.models.compute.blocks.encoder import AxialRope, LayerNorm, attend
from kvfold.models.compute.entries import Role
from kvfold.models.compute.layer import Block
from kvfold.models.compute.recorder import Gain, Mode, Projection, Recorder, RmsNorm


@dataclass(frozen=True)
class NormedBranch:
    """As `Branch`, with a LayerNorm before its block."""

    block: Block
    before: LayerNorm

    def record(self, r: Recorder, x: Tensor, out: Tensor) -> None:
        normed = r.buffer("normed", x.shape[1])
        self.before.record(r, x, normed)
        self.block.record(r, normed, None, out, "add")


@dataclass(frozen=True)
class Projector:
    """One linear, with no bias."""

    module: str

    def projection(self, r: Recorder, x: Tensor, out: Tensor) -> Projection:
        return r.projection(self.module, x.shape[1], (out.shape[1], Role.BULK))

    def record(self, r: Recorder, x: Tensor, norm: Gain | None, out: Tensor, mode: Mode) -> None:
        r.linear(x, [self.projection(r, x, out)], out, mode, norm=norm)


@dataclass(frozen=True, kw_only=True)
class ClippedAttention:
    """Gemma 4's. With `clips`, each linear's input and output are held within bounds that it was trained with."""

    heads: int
    head_dim: int
    eps: float
    rope: AxialRope
    clips: bool

    def record(self, r: Recorder, x: Tensor, norm: Gain | None, out: Tensor, mode: Mode) -> None:
        assert mode == "store"
        queries, keys, values, attended = (r.buffer(part, self.heads, self.head_dim) for part in "qkva")
        for part, heads in zip("qkv", (queries, keys, values), strict=True):
            _linear(r, f"attn_{part}", x, norm, heads.flatten(1), self.clips)
            r.norm(heads, r.gain(RmsNorm(None if part == "v" else f"attn_{part}_norm.weight", self.eps), self.head_dim))
            if part != "v":
                self.rope.record(r, heads)
        reader = Projector("attn_out").projection(r, attended.flatten(1), out)
        attend(r, (queries, keys, values), 1.0, attended, reader)
        _linear(r, "attn_out", attended.flatten(1), None, out, self.clips)


@dataclass(frozen=True, kw_only=True)
class ClippedMlp:
    width: int
    clips: bool

    def record(self, r: Recorder, x: Tensor, norm: Gain | None, out: Tensor, mode: Mode) -> None:
        assert mode == "store"
        gate, up = r.buffer("gate", self.width), r.buffer("up", self.width)
        _linear(r, "ffn_gate", x, norm, gate, self.clips)
        _linear(r, "ffn_up", x, norm, up, self.clips)
        r.elementwise(gate, gate, function="gelu", factor=up)
        _linear(r, "ffn_down", gate, None, out, self.clips)


def _linear(r: Recorder, module: str, x: Tensor, norm: Gain | None, out: Tensor, clips: bool) -> None:
    def bounds(side: str) -> tuple[float, ...]:
        return tuple(float(r.floats(f"{module}.{side}_{end}", 1)) for end in ("min", "max"))

    if not clips:
        Projector(module).record(r, x, norm, out, "store")
        return
    clipped = r.buffer("clipped", x.shape[1])
    if norm is not None:
        r.norm(x, norm, clipped)
    r.elementwise(x if norm is None else clipped, clipped, bounds=bounds("input"))
    Projector(module).record(r, clipped, None, out, "store")
    r.elementwise(out, out, bounds=bounds("output"))
