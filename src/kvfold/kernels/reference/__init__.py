"""The PyTorch back end: slow, short, and the statement of what each instruction means."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, silu

from kvfold.kernels import instructions as ins
from kvfold.kernels.backend import Program
from kvfold.kernels.batch import AnyBatch, Batch, StateBatch, batch_of
from kvfold.kernels.reference import paged, scans
from kvfold.kernels.reference.routing import route
from kvfold.kernels.row_major import RowMajorBackend
from kvfold.kernels.weight import ROW_BLOCK, Weight

_ROWS_AT_ONCE = 2048  # bounds the float copy of a weight
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": silu,
    "gelu": partial(gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "gelu_erf": lambda x: x * torch.erfc(x * -(0.5**0.5)) / 2,
}


class ReferenceBackend(RowMajorBackend):
    name = "reference"
    path = "pytorch"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.threads = torch.get_num_threads()
        self.arithmetic = f"reference-2-{device.type}-{torch.__version__}"

    def compile(self, instructions: Sequence[ins.Instruction]) -> Program:
        recorded = tuple(instructions)

        def program(rows: int, batches: Sequence[AnyBatch] = ()) -> None:
            with torch.no_grad():
                for op in recorded:
                    self._execute(op, rows, batches)

        return program

    def _execute(self, op: ins.Instruction, n: int, batches: Sequence[AnyBatch]) -> None:
        match op:
            case ins.Embed():
                for row, token in enumerate(op.ids[:n].tolist()):
                    block = self.read_rows(op.table, token - token % ROW_BLOCK, token + 1)
                    op.out[row] = block.dequantize()[-1]
            case ins.Norm(bias=Tensor() as bias):
                op.out[:n] = layer_norm(op.x[:n], bias.shape, op.gain, bias, op.eps)
            case ins.Norm():
                op.out[:n] = _rms_norm(op.x[:n], op.gain, op.eps)
            case ins.Elementwise():
                op.out[:n] = _elementwise(op, n)
            case ins.Linear():
                self._linear(op, n)
            case ins.HeadLinear():
                for head in range(op.weight.stack):
                    op.out[:n, head] = self._multiply(op.x[:n, head], op.weight, head)
            case ins.Angles():
                angles = op.positions[:n, None].float() * op.frequencies
                gain = op.gain * (1 + op.growth * (op.positions[:n, None] // op.period).clamp(min=0).log1p())
                op.cos[:n], op.sin[:n] = angles.cos() * gain, angles.sin() * gain
            case ins.ApplyRope():
                x, cos, sin = op.x[:n], op.cos[:n, None], op.sin[:n, None]
                a, b = (x[..., 0::2], x[..., 1::2]) if op.interleaved else x.chunk(2, dim=-1)
                a[:], b[:] = a * cos - b * sin, b * cos + a * sin
            case ins.Append():
                paged.append(op, n, batch_of(Batch, batches, op.group))
            case ins.Seal():
                paged.seal(op, batch_of(Batch, batches, op.group))
            case ins.Attend():
                paged.attend(op, batch_of(Batch, batches, op.group))
            case ins.SpanAttend():
                _span_attend(op, n)
            case ins.Route():
                op.chosen[:n], op.shares[:n] = route(op, op.logits[:n])
            case ins.Experts():
                self._experts(op, n)
            case ins.Convolve():
                scans.convolve(op, n, batch_of(StateBatch, batches, op.group))
            case ins.DeltaRule():
                scans.delta_rule(op, n, batch_of(StateBatch, batches, op.group))

    def _multiply(self, x: Tensor, weight: Weight, index: int = 0) -> Tensor:
        starts = range(0, weight.rows, _ROWS_AT_ONCE)
        return torch.cat([x @ self.read_rows(weight, s, s + _ROWS_AT_ONCE, index).dequantize().T for s in starts], 1)

    def _linear(self, op: ins.Linear, n: int) -> None:
        x = op.x[:n]
        if op.norm_gain is not None:
            x = _rms_norm(x, op.norm_gain, op.norm_eps)
        if op.input_scale is not None:
            x = x * op.input_scale
        if op.input_order is not None:
            x = x.index_select(1, op.input_order)
        y = torch.cat([self._multiply(x, weight) for weight in op.weights], dim=1)
        if op.bias is not None:
            y += op.bias
        if op.mode == "gated":
            gate, up = y.chunk(2, dim=1)
            y = _FUNCTIONS[op.activation](gate) * up
        op.out[:n] = _FUNCTIONS[op.function](op.out[:n] + y if op.mode == "add" else y)

    def _experts(self, op: ins.Experts, n: int) -> None:
        for expert in op.chosen[:n].unique().tolist():
            rows, ranks = (op.chosen[:n] == expert).nonzero(as_tuple=True)
            both = torch.cat([self._multiply(op.x[rows], weight, expert) for weight in (op.gate, op.up)], dim=1)
            if op.gate_up_bias is not None:
                both += op.gate_up_bias[expert]
            gate, up = both.chunk(2, dim=1)
            if op.activation == "clamped":
                gate, up = gate.clamp(max=op.limit), up.clamp(-op.limit, op.limit)
                hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
            else:
                hidden = _FUNCTIONS[op.activation](gate) * up
            y = self._multiply(hidden, op.down, expert)
            if op.down_bias is not None:
                y += op.down_bias[expert]
            op.out[rows] += op.shares[rows, ranks, None] * y


def _elementwise(op: ins.Elementwise, n: int) -> Tensor:
    y = _FUNCTIONS[op.function](op.x[:n] * op.x_scale)
    if op.factor is not None:
        y = y * op.factor[:n]
    if op.term is not None:
        y = y + op.term[:n]
    return y * op.scale if op.bounds is None else (y * op.scale).clamp(*op.bounds)


def _span_attend(op: ins.SpanAttend, n: int) -> None:
    for span in op.spans[:n].unique(dim=0):
        rows, seen = (op.spans[:n] == span).all(dim=1).nonzero()[:, 0], slice(*span.tolist())
        weights = (torch.einsum("qhd,khd->qhk", op.queries[rows], op.keys[seen]) * op.scale).softmax(dim=-1)
        op.out[rows] = torch.einsum("qhk,khd->qhd", weights, op.values[seen])


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * gain
