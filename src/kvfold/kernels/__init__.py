"""The back ends, behind one interface: C++ for CPUs, Triton for GPUs, and a PyTorch reference."""

import os
from functools import cache

import torch

from kvfold.errors import KvfoldError, Option
from kvfold.kernels.backend import Backend

MAX_THREADS = 1024


def get_backend(device: str | torch.device = "auto", threads: int | None = None) -> Backend:
    """The back end for a device. KVFOLD_BACKEND and KVFOLD_ISA override the choice."""
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise KvfoldError(Option("threads"), f" must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return _backend(str(device), threads, os.environ.get("KVFOLD_BACKEND"), os.environ.get("KVFOLD_ISA"))


@cache
def _backend(device_name: str, threads: int | None, name: str | None, isa: str | None) -> Backend:
    device = _device(device_name)
    name = name or ("cpu" if device.type == "cpu" else "triton")
    if name == "reference":
        from kvfold.kernels.reference import ReferenceBackend

        return ReferenceBackend(device)
    if name == "triton":
        from kvfold.kernels.triton import TritonBackend

        return TritonBackend(device)
    if name != "cpu":
        raise KvfoldError(f"unknown KVFOLD_BACKEND {name!r}: choose from cpu, triton, reference")
    if device.type != "cpu":
        raise KvfoldError(f"KVFOLD_BACKEND=cpu cannot run on device {device_name!r}")
    from kvfold.kernels.cpu import CpuBackend

    return CpuBackend(isa or None, threads)


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name in ("auto", "cpu"):
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise KvfoldError("unknown ", Option("device"), f" {name!r}: choose from auto, cpu, cuda, cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise KvfoldError(
            Option("device"), f" {name!r} is not available: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
