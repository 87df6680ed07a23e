"""Checks of arguments' types and shapes. Each error names the argument, and `torch.compile` can trace them all."""

from numbers import Real

import torch
from torch import Tensor

from kvfold.errors import KvfoldError

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INT32_MAX = 2**31 - 1
Indices = Tensor | list[int] | range

_FLOAT32_MAX = torch.finfo(torch.float32).max
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def instance(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise KvfoldError(f"{name} must be a {wanted}, not {type(value).__name__}")


def shape(name: str, x: Tensor, *axes: int | str) -> None:
    """An axis is a size, or a name that admits any size. A first axis of "..." stands for any number of them."""
    sizes, fixed = x.shape, axes
    if axes and isinstance(axes[0], str) and axes[0] == "...":
        fixed = axes[1:]
        sizes = sizes[-len(fixed) :]
    fits = len(sizes) == len(fixed)
    for size, axis in zip(sizes, fixed, strict=False):
        fits = fits and (isinstance(axis, str) or size == axis)
    if not fits:
        wanted, found = (", ".join([f"{axis}" for axis in each]) for each in (axes, x.shape))
        raise KvfoldError(f"{name} must have shape [{wanted}], not [{found}]")


def floats(name: str, x: Tensor, device: torch.device | None, *axes: int | str) -> None:
    instance(name, x, Tensor)
    if x.dtype not in FLOATS:
        raise KvfoldError(f"{name} must be float32, bfloat16 or float16, not {x.dtype}")
    if device is not None and x.device != device:
        raise KvfoldError(f"{name} must be on {device}, not {x.device}")
    shape(name, x, *axes)


def integers(name: str, values: object, *axes: int | str) -> Tensor:
    """An integer tensor on any device, or a list or array made into one."""
    if not isinstance(values, Tensor):
        try:
            values = torch.as_tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise KvfoldError(f"{name} must be a tensor or list of integers: {error}") from None
        values = values if values.numel() else values.long()
    if values.dtype not in _INTEGERS:
        raise KvfoldError(f"{name} must hold integers, not {values.dtype}")
    shape(name, values, *axes)
    return values


def count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool) or not least <= value <= INT32_MAX:
        raise KvfoldError(f"{name} must be a whole number from {least} to {INT32_MAX}, not {value!r}")


def number(name: str, value: float, *, positive: bool = False) -> float:
    if not isinstance(value, (float, Real)) or not (0 if positive else -_FLOAT32_MAX) < value < _FLOAT32_MAX:
        raise KvfoldError(f"{name} must be a finite number{' above 0' if positive else ''} in float32, not {value!r}")
    return float(value)
