"""The functions that gates and elementwise steps apply. None overflows on the way to a finite result."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1  # dividing by this undoes the rounding of the logarithm's argument
    return tl.maximum(x, 0.0) + small * tl.where(rounded == 0, 1.0, tl.log(1 + small) / rounded)


@triton.jit
def apply(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "sigmoid":
        x = sigmoid(x)
    elif FUNCTION == "silu":
        x *= sigmoid(x)
    elif FUNCTION == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the factor is 2 sqrt(2 / pi)
        x *= sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))
    elif FUNCTION == "gelu_erf":
        x *= 0.5 + 0.5 * tl.erf(0.7071067812 * x)
    elif FUNCTION == "tanh":  # near zero the closed form cancels
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        x = tl.where(tl.abs(x) < 0.2, series, 2 * sigmoid(2 * x) - 1)
    return x


@triton.jit
def combine(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped":
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        y = gate * sigmoid(1.702 * gate) * (tl.clamp(up, -limit, limit, tl.PropagateNan.ALL) + 1)
    else:
        y = apply(gate, ACTIVATION) * up
    return y
