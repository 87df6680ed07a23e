"""The operations around attention: low-bit linears, the gated MLP, RMSNorm and RoPE."""

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats.weight_format import weight_format
from kvfold.kernels import instructions as ins
from kvfold.kernels.weight import Weight
from kvfold.ops import checks
from kvfold.ops.checks import Indices
from kvfold.ops.operators import Opaque, backend_for, buffer, operator, optional_buffer, output, result


class Packed(Opaque):
    """A matrix, or a stack of them, on the back end that packed it."""

    def __init__(self, name: str, matrix: Tensor, weights: str) -> None:
        super().__init__()
        format = weight_format(weights)
        self._backend = backend_for(matrix.device)
        self.format, self.device, (self.rows, self.columns) = weights, matrix.device, matrix.shape[-2:]
        if not matrix.numel():
            raise KvfoldError(f"{name} is empty: its shape is {list(matrix.shape)}")
        try:
            self.weight: Weight = self._backend.pack(matrix.detach(), format)
        except KvfoldError as error:
            raise KvfoldError(f"{name}: {error}") from None

    def run(self, instructions: list[ins.Instruction], rows: int) -> None:
        # The number of threads follows PyTorch's, but only the back end that packed a weight can read it.
        current = backend_for(self.device)
        if rows:
            (current if current.arithmetic == self._backend.arithmetic else self._backend).run(instructions, rows)


class LowBitWeight:
    """A linear layer's `matrix` [out_features, in_features], rounded to the format `weights`, on the same device."""

    def __init__(self, matrix: Tensor, *, weights: str = "int8") -> None:
        checks.floats("matrix", matrix, None, "out_features", "in_features")
        self._packed = Packed("matrix", matrix, weights)

    @property
    def shape(self) -> tuple[int, int]:
        return self._packed.rows, self._packed.columns

    @property
    def nbytes(self) -> int:
        return self._packed.weight.nbytes

    def dequantize(self) -> Tensor:
        """float32 [out_features, in_features]: the numbers that the weight stands for."""
        return self._packed._backend.read_rows(self._packed.weight).dequantize().clone()


def linear(x: Tensor, weight: LowBitWeight, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias: [..., in_features] -> [..., out_features], in x's dtype."""
    checks.instance("weight", weight, LowBitWeight)
    packed = weight._packed
    checks.floats("x", x, packed.device, "...", packed.columns)
    if bias is not None:
        checks.floats("bias", bias, packed.device, packed.rows)
    out = output(x, *x.shape[:-1], packed.rows)
    _linear(x, packed, bias, out)
    return result(out, x.dtype, x, bias)


def gated_mlp(x: Tensor, gate: LowBitWeight, up: LowBitWeight, down: LowBitWeight) -> Tensor:
    """down(SiLU(gate(x)) * up(x)), in x's dtype. `gate` and `up` have one shape and format, and run as one kernel."""
    for name, weight in (("gate", gate), ("up", up), ("down", down)):
        checks.instance(name, weight, LowBitWeight)
        if weight._packed.device != gate._packed.device:
            raise KvfoldError(f"{name} must be on {gate._packed.device}, not {weight._packed.device}")
    if up.shape != gate.shape or up._packed.format != gate._packed.format:
        wanted, found = (f"{weight._packed.format} {weight.shape}" for weight in (gate, up))
        raise KvfoldError(f"up must have gate's format and shape, {wanted}, not {found}")
    if down.shape[1] != gate.shape[0]:
        raise KvfoldError(f"down must take gate's {gate.shape[0]} outputs, not {down.shape[1]}")
    checks.floats("x", x, gate._packed.device, "...", gate.shape[1])
    out = output(x, *x.shape[:-1], down.shape[0])
    _gated_mlp(x, gate._packed, up._packed, down._packed, out)
    return result(out, x.dtype, x)


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x ** 2) + eps) * weight over the last axis, computed in float32 and returned in x's dtype."""
    checks.floats("x", x, None, "...", "dim")
    checks.floats("weight", weight, x.device, x.shape[-1])
    if checks.number("eps", eps) < 0:
        raise KvfoldError(f"eps must not be negative, but is {eps}")
    out = output(x, *x.shape)
    _rms_norm(x, weight, float(eps), out)
    return result(out, x.dtype, x, weight)


def rope(x: Tensor, positions: Indices, frequencies: Tensor, *, interleaved: bool = False, gain: float = 1.0) -> Tensor:
    """A copy of `x` [..., heads, dim] in which pair i is turned by `positions` [...] times `frequencies[i]`.

    The pairs lie in the first 2 * len(frequencies) channels, and the rest pass through. Pair i is channels
    (i, i + len(frequencies)), or (2i, 2i + 1) when `interleaved`. `gain` scales the turned channels, as YaRN needs.
    """
    checks.floats("x", x, None, "...", "heads", "dim")
    checks.floats("frequencies", frequencies, x.device, "pairs")
    if not 0 < 2 * frequencies.shape[0] <= x.shape[-1]:
        raise KvfoldError(f"frequencies must have 1 to {x.shape[-1] // 2} entries, not {frequencies.shape[0]}")
    positions, out = checks.integers("positions", positions, *x.shape[:-2]), output(x, *x.shape)
    _rope(x, positions, frequencies, bool(interleaved), checks.number("gain", gain), out)
    return result(out, x.dtype, x, frequencies)


def _rows(x: Tensor) -> Tensor:
    return buffer(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))


@operator("out")
def _linear(x: Tensor, packed: Packed, bias: Tensor | None, out: Tensor) -> None:
    rows = _rows(x)
    packed.run(
        [ins.Linear(x=rows, weights=(packed.weight,), bias=optional_buffer(bias), out=_rows(out))], rows.shape[0]
    )


@operator("out")
def _gated_mlp(x: Tensor, gate: Packed, up: Packed, down: Packed, out: Tensor) -> None:
    if not gate._backend.arithmetic == up._backend.arithmetic == down._backend.arithmetic:
        raise KvfoldError("gate, up and down were packed under different values of KVFOLD_BACKEND or KVFOLD_ISA")
    rows = _rows(x)
    hidden = output(rows, rows.shape[0], gate.rows)
    first = ins.Linear(x=rows, weights=(gate.weight, up.weight), mode="gated", out=hidden)
    gate.run([first, ins.Linear(x=hidden, weights=(down.weight,), out=_rows(out))], rows.shape[0])


@operator("out")
def _rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    if x.numel():
        rows = buffer(x.reshape(-1, 1, x.shape[-1]))
        op = ins.Norm(x=rows, gain=buffer(weight), eps=eps, out=out.view(rows.shape))
        backend_for(x.device).run([op], rows.shape[0])


@operator("out")
def _rope(x: Tensor, positions: Tensor, frequencies: Tensor, interleaved: bool, gain: float, out: Tensor) -> None:
    if not x.numel():
        return
    narrow = positions.reshape(-1).to(torch.int32, memory_format=torch.contiguous_format).contiguous()
    if positions.dtype == torch.int64 and not torch.equal(narrow.long(), positions.reshape(-1)):
        raise KvfoldError("positions must fit in 32 bits")
    rows, pairs = narrow.shape[0], frequencies.shape[0]
    cos, sin = output(x, rows, pairs), output(x, rows, pairs)
    turned = out.copy_(x.detach()).view(rows, *x.shape[-2:])[..., : 2 * pairs]
    angles = ins.Angles(positions=narrow.to(x.device), frequencies=buffer(frequencies), gain=gain, cos=cos, sin=sin)
    backend_for(x.device).run([angles, ins.ApplyRope(x=turned, cos=cos, sin=sin, interleaved=interleaved)], rows)
