"""Where launches go: a GPU, or Triton's interpreter on the CPU."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
import triton

from kvfold.kernels.triton.launch import Chip

Run = Callable[[], None]


class Graph(Protocol):
    def replay(self) -> None: ...


class Device(Protocol):
    name: str
    chip: Chip
    pinned: bool  # whether uploads come from pinned memory, so that the host needn't wait for them

    def current(self) -> AbstractContextManager[Any]:
        """The context in which launches are made."""

    def capture(self, run: Run, beside: Graph | None) -> Graph:
        """Record what `run` launches, without running it. It shares scratch memory with `beside`."""


class Gpu:
    pinned = True

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
        self.name, self.chip = properties.name, Chip(properties.multi_processor_count, limits["max_shared_mem"])
        self._device = device
        self._capturing = threading.Lock()
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device)

    def capture(self, run: Run, beside: Graph | None) -> Graph:
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        pool = beside.pool() if isinstance(beside, torch.cuda.CUDAGraph) else None
        with self._capturing, _no_collection(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                run()
            except BaseException:
                with suppress(RuntimeError):  # the stream must leave capture, but the first error is the cause
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph


@contextmanager
def _no_collection() -> Iterator[None]:
    """If the garbage collector freed an old graph in the middle of a capture, CUDA would abandon the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Interpreter:
    """Stands in for a chip small enough that tests split their work as a real one would."""

    name = "interpreter"
    chip = Chip(processors=1, shared_memory=1 << 17)
    pinned = False
    _running = threading.Lock()  # the interpreter keeps the running program's index in a global

    @contextmanager
    def current(self) -> Iterator[None]:
        with self._running, np.errstate(all="ignore"):  # masked lanes hold NaN and infinities, as they do on a GPU
            yield

    def capture(self, run: Run, beside: Graph | None) -> Graph:
        """`run` is bound to the tensors and shapes of the step that was captured, as a graph would be."""
        return SimpleNamespace(replay=run)
