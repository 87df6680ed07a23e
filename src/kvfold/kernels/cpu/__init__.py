"""The C++ back end. `csrc/` holds its kernels."""

import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from kvfold import _native
from kvfold.errors import KvfoldError
from kvfold.formats.packing import Bytes, Packing
from kvfold.formats.planes import field_kinds, fields
from kvfold.formats.weight_format import WeightFormat
from kvfold.formats.weights import FLOAT_FORMATS, Quantized, quantize
from kvfold.kernels.backend import Backend, Program, check_rows
from kvfold.kernels.cpu.cores import available_cores
from kvfold.kernels.instructions import Instruction
from kvfold.kernels.memory import WeightArena, reserve
from kvfold.kernels.weight import Weight
from kvfold.zeros import ReadyZeros

# Raise this with any change that can alter a bit of any result. Stored pages from before it are then misses.
ARITHMETIC_VERSION = 3


def supported_isas() -> list[str]:
    """The CPU paths that this machine can run, fastest first."""
    return _native.supported_isas()


class CpuBackend(Backend):
    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, isa: str | None = None, threads: int | None = None) -> None:
        supported = supported_isas()
        if isa is not None and isa not in supported:
            raise KvfoldError(f"KVFOLD_ISA={isa} cannot run on this CPU: choose from {', '.join(supported)}")
        if isa is None and supported[0] == "portable":
            warnings.warn("this CPU has neither AVX2 nor Arm dot products: using the slow portable path", stacklevel=2)
        self.path = isa or supported[0]
        self.arithmetic = f"cpu-{ARITHMETIC_VERSION}-{platform.machine()}-{self.path}"
        self.threads = threads or available_cores()
        self._machine = _native.Machine(self.path, self.threads)
        self._arena = WeightArena()

    def new_weight(self, format: WeightFormat, rows: int, columns: int, stack: int = 1) -> Weight:
        size = _native.matrix_bytes(format, rows, columns)
        return Weight(format, rows, columns, self._arena.take(stack * size).view(stack, size))

    @contextmanager
    def using_memory(self, ready: ReadyZeros | None) -> Iterator[None]:
        self._arena.ready = ready
        try:
            yield
        finally:
            self._arena.ready = None

    def finish_model(self) -> None:
        self._arena.leave_chunk()

    def write_rows(self, weight: Weight, block: Tensor | Quantized, start: int = 0, index: int = 0) -> None:
        if isinstance(block, Tensor) and weight.format.plain:
            floats = block.detach() if block.dtype in FLOAT_FORMATS else block.detach().float()
            self._machine.quantize_rows(weight, index, start, floats.cpu().contiguous())
            return
        if isinstance(block, Tensor):
            block = quantize(block.detach(), weight.format)
        check_rows(weight, block)
        self._machine.write_rows(weight, index, start, {name: _bytes(x.cpu()) for name, x in fields(block).items()})

    def write_packed(
        self, weight: Weight, packing: Packing, planes: Sequence[Bytes], rows: Tensor, start: int = 0, index: int = 0
    ) -> bool:
        self._machine.write_packed(weight, index, start, packing, tuple(planes), rows.contiguous().numpy())
        return True

    def read_rows(self, weight: Weight, start: int = 0, stop: int | None = None, index: int = 0) -> Quantized:
        rows, kinds = len(range(weight.rows)[start:stop]), field_kinds(weight.format, weight.columns)
        tensors = {name: torch.empty(rows, count, dtype=dtype) for name, (dtype, count) in kinds.items()}
        self._machine.read_rows(weight, index, start, {name: _bytes(x) for name, x in tensors.items()})
        return Quantized(weight.format, weight.columns, **tensors)

    def compile(self, instructions: Sequence[Instruction]) -> Program:
        return _native.Program(self._machine, tuple(instructions))

    def limits(self) -> tuple[float, float]:
        """This machine's bytes a second from memory and int8 operations a second, measured now on these threads."""
        memory, _ = reserve(512 << 20)
        memory.numpy()[::4096] = 1  # untouched memory would all be one cached page of zeros
        return self._machine.limits(memory)

    def trace(self, work: Callable[[], object]) -> list[tuple[float, list[float]]]:
        """Run all of `work`'s tasks on this thread. Returns, for each stage, the seconds before it and of each task."""
        return self._machine.trace(work)


def _bytes(rows: Tensor) -> Tensor:
    """uint8 [rows, bytes], copied only if the rows are not contiguous."""
    return rows.contiguous().view(-1).view(torch.uint8).view(len(rows), rows.shape[-1] * rows.element_size())
