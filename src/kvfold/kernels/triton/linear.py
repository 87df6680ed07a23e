"""Linears and per-head linears, as products with weights of one format."""

from collections.abc import Iterator
from itertools import groupby

from kvfold.kernels.instructions import Elementwise, HeadLinear, Linear
from kvfold.kernels.triton.few_rows import few_rows
from kvfold.kernels.triton.launch import Chip, Launch
from kvfold.kernels.triton.many_rows import many_rows
from kvfold.kernels.triton.product import Product
from kvfold.kernels.triton.rowwise import elementwise
from kvfold.kernels.triton.staging import Step

FEW_ROWS = 2


def linear(op: Linear, step: Step, chip: Chip) -> Iterator[Launch]:
    start = 0
    for _, run in groupby(op.weights, key=lambda weight: weight.format):
        weights = tuple(run)
        span = slice(start, start := start + sum(weight.rows for weight in weights))
        product = Product(
            x=op.x[:, None],
            weights=weights,
            out=op.out[:, None, span],
            mode=op.mode,
            activation=op.activation,
            bias=None if op.bias is None else op.bias[None, span],
            norm_gain=op.norm_gain,
            norm_eps=op.norm_eps,
            input_scale=op.input_scale,
            input_order=op.input_order,
        )
        yield from (few_rows if step.rows <= FEW_ROWS else many_rows)(product, step, chip)
    if op.function != "identity":
        yield elementwise(Elementwise(x=op.out[:, None], out=op.out[:, None], function=op.function), step)


def head_linear(op: HeadLinear, step: Step, chip: Chip) -> Iterator[Launch]:
    product = Product(x=op.x, weights=(op.weight,), out=op.out)
    return (few_rows if step.rows <= FEW_ROWS else many_rows)(product, step, chip)
