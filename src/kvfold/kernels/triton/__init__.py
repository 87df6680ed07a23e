"""The Triton back end, for GPUs. With TRITON_INTERPRET=1 the same kernels run on the CPU, slowly, for tests.

In a step, the host checks every index (`bounds.py`) and copies the batches into one array whose sizes are powers of two
(`staging.py`). Each instruction becomes a launch or a few (`lowering.py`), which read the true number of rows from that
array, so small steps can be replayed as CUDA graphs (`program.py`).

Sealing gives the same bytes as the CPU, and FP8 is made and read with integer operations, so it needs no FP8 hardware.
The delta rule scans a prompt's tokens one by one, and has no chunked form on the matrix units.

`pytest tests/triton` runs a selection of cases under the interpreter, and this runs them all:

    KVFOLD_BACKEND=triton TRITON_INTERPRET=1 pytest -p tests.triton.plugin tests/kernels tests/triton

The interpreter cannot show races, graph capture or speed, and it accepts code that the compiler rejects. So after any
change to a kernel, run `benchmarks/gpu_compile.py`, whose arguments select cases. Tiles are sized to a thread's 255
registers under Triton 3.9, and another version may spill, which costs only speed. Two cases do spill on sm_90: latent
attention over an FP8 cache (312 bytes), and int8 experts with every option (8 bytes).
"""

from collections.abc import Sequence

import torch

from kvfold.errors import KvfoldError
from kvfold.extras import needs_extra
from kvfold.kernels.backend import Program
from kvfold.kernels.instructions import Instruction
from kvfold.kernels.row_major import RowMajorBackend

with needs_extra("gpu"):
    import triton

from kvfold.kernels.triton.devices import Device, Gpu, Interpreter
from kvfold.kernels.triton.program import TritonProgram

# Triton reads the variable as it defines each kernel, so what counts is its value when they were imported.
_INTERPRETED = bool(triton.knobs.runtime.interpret)


class TritonBackend(RowMajorBackend):
    name = "triton"
    threads = 1

    def __init__(self, device: torch.device) -> None:
        if device.type == "cpu" and not _INTERPRETED:
            raise KvfoldError('the triton back end needs device="cuda", or TRITON_INTERPRET=1 to run slowly on the CPU')
        self.device = device
        self._target: Device = Interpreter() if _INTERPRETED else Gpu(device)
        self.path = self._target.name
        self.arithmetic = f"triton-3-{self.path}-{triton.__version__}"

    def compile(self, instructions: Sequence[Instruction]) -> Program:
        return TritonProgram(instructions, self._target, self.device)
