"""How the operations meet PyTorch: `torch.compile`, autograd, and the back ends' float32 buffers."""

import inspect
import secrets
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.kernels import get_backend
from kvfold.kernels.backend import Backend

P = ParamSpec("P")

_alive: "weakref.WeakValueDictionary[int, Opaque]" = weakref.WeakValueDictionary()


class Opaque:
    """An object that a compiled graph knows only by a handle: a tensor that holds its number.

    Were a pool's pages passed as tensors, the compiler would be free to copy them all to undo a mutation. And since a
    handle is an input and not a constant, one compiled layer serves every layer's pool and weights.
    """

    def __init__(self) -> None:
        number = secrets.randbits(63)  # so that a graph saved by one process finds no stranger in another
        _alive[number] = self
        with torch.inference_mode(False):
            self._handle = torch.tensor(number, device="cpu")

    def __reduce__(self) -> str:
        raise KvfoldError(f"a {type(self).__name__} cannot be copied or pickled: its bytes belong to this process")


def operator(*mutated: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Hide a function from the compiler, as a custom operator that writes to its `mutated` arguments.

    Arguments are positional. Outside a compiler the function is called directly, which saves the dispatcher's time.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())
        opaque = [inspect.isclass(each.annotation) and issubclass(each.annotation, Opaque) for each in parameters]

        def kernel(*args: Any) -> None:
            function(*(_find(arg) if held else arg for arg, held in zip(args, opaque, strict=True)))

        kernel.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[p.replace(annotation=Tensor) if held else p for p, held in zip(parameters, opaque, strict=True)]
        )
        registered = torch.library.custom_op(f"kvfold::{function.__name__.lstrip('_')}", kernel, mutates_args=mutated)

        def call(*args: Any) -> None:
            if torch.compiler.is_compiling():
                registered(*[arg._handle if isinstance(arg, Opaque) else _detached(arg) for arg in args])
            else:
                function(*args)

        return call

    return decorate


def _find(handle: Tensor) -> Opaque:
    found = _alive.get(int(handle))
    if found is None:
        raise KvfoldError("this graph refers to a pool or a weight that no longer exists, or to another process's")
    return found


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def backend_for(device: str | torch.device) -> Backend:
    """The device's back end, on no more threads than PyTorch has been allowed."""
    backend, threads = get_backend(device), torch.get_num_threads()
    return backend if backend.threads <= threads else get_backend(device, threads)


def buffer(x: Tensor) -> Tensor:
    """`x` as an instruction takes it: float32, with a contiguous last axis. It is copied only if it has to be."""
    x = (x.detach() if x.requires_grad else x).float()
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def optional_buffer(x: Tensor | None) -> Tensor | None:
    return None if x is None else buffer(x)


def output(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def result(out: Tensor, dtype: torch.dtype, *inputs: Tensor | None) -> Tensor:
    """`out` in `dtype`. If autograd follows an input, a backward pass will fail here, rather than quietly stop."""
    if torch.is_grad_enabled():
        for x in inputs:
            if x is not None and x.requires_grad:
                out = _NoGradient.apply(out, x)  # type: ignore[no-untyped-call]
    return out if out.dtype == dtype else out.to(dtype)


@operator("gradient")
def _refuse_backward(incoming: Tensor, gradient: Tensor) -> None:
    raise KvfoldError("kvfold.ops has no gradients: to train through low-bit weights, use kvfold.optimize")


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, source: Tensor) -> Tensor:
        ctx.source_shape = source.shape
        return out.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[None, Tensor]:
        # An operator, because the compiler traces this method even for callers who never run it.
        gradient = incoming.new_empty(ctx.source_shape)
        _refuse_backward(incoming, gradient)
        return None, gradient
