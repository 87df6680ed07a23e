"""The C++ back end. `csrc/` holds its kernels."""

import platform
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from kvfold import _native
from kvfold.errors import KvfoldError
from kvfold.formats.catalog import GROUP, Element, round_up
from kvfold.formats.weights import CODE_DTYPES, Quantized
from kvfold.kernels.backend import Backend, Program
from kvfold.kernels.cpu.cores import available_cores
from kvfold.kernels.instructions import Instruction
from kvfold.kernels.memory import Arena, reserve
from kvfold.kernels.weight import Weight

# Raise this with any change that can alter a bit of any result. Stored pages from before it are then misses.
ARITHMETIC_VERSION = 1

_FLOAT_ELEMENTS = {torch.float32: Element.F32, torch.bfloat16: Element.BF16, torch.float16: Element.F16}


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
        self._arena = Arena()

    def new_weight(self, element: Element, rows: int, columns: int, stack: int = 1) -> Weight:
        size = _native.matrix_bytes(element, rows, columns)
        return Weight(element, rows, columns, self._arena.take(stack * size).view(stack, size))

    def write_rows(self, weight: Weight, block: Tensor | Quantized, start: int = 0, index: int = 0) -> None:
        if isinstance(block, Quantized):
            if block.columns != weight.columns:
                raise KvfoldError(f"the rows have {block.columns} columns, but the weight has {weight.columns}")
            element, codes, scales = block.element, block.codes, block.scales
        else:
            codes, scales = block.detach() if block.dtype in _FLOAT_ELEMENTS else block.detach().float(), None
            element = _FLOAT_ELEMENTS[codes.dtype]
        if scales is not None:
            scales = scales.cpu().contiguous()
        self._machine.write_rows(weight, index, start, element, _bytes(codes.cpu()), scales)

    def read_rows(self, weight: Weight, start: int = 0, stop: int | None = None, index: int = 0) -> Quantized:
        element = weight.element
        rows = len(range(weight.rows)[start:stop])
        width = round_up(weight.columns, GROUP) if element.scaled else weight.columns
        codes = torch.empty(rows, width * element.bits // 8, dtype=torch.uint8)
        scales = torch.empty(rows, width // GROUP, dtype=torch.float16) if element.scaled else None
        self._machine.read_rows(weight, index, start, element, codes, scales)
        return Quantized(element, weight.columns, codes.view(CODE_DTYPES[element]), scales)

    def compile(self, instructions: Sequence[Instruction]) -> Program:
        return _native.Program(self._machine, tuple(instructions))

    def limits(self) -> tuple[float, float]:
        """This machine's bytes a second from memory and int8 operations a second, measured now on these threads."""
        memory, _ = reserve(512 << 20)
        memory.numpy()[::4096] = 1  # untouched memory would all be one cached page of zeros
        return self._machine.limits(memory)


def _bytes(rows: Tensor) -> Tensor:
    """uint8 [rows, bytes], copied only if the rows are not contiguous."""
    return rows.contiguous().view(-1).view(torch.uint8).view(len(rows), rows.shape[-1] * rows.element_size())
