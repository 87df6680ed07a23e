"""The interface between models and hardware."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats.packing import Bytes, Packing
from kvfold.formats.weight_format import WeightFormat
from kvfold.formats.weights import Quantized
from kvfold.kernels.batch import AnyBatch
from kvfold.kernels.instructions import Instruction
from kvfold.kernels.weight import Weight
from kvfold.zeros import ReadyZeros


class Program(Protocol):
    def __call__(self, rows: int, batches: Sequence[AnyBatch] = ()) -> None:
        """Run the instructions in order over the first `rows` rows of their buffers, with a batch for each group.

        A long run can be cut short by KeyboardInterrupt. Pages sealed by earlier runs are then unharmed, but the live
        states of this run's sequences are lost.
        """


class Backend(ABC):
    """Holds weights, and runs instructions. Safe to call from many threads, but a program's buffers are its own."""

    name: str  # a value of KVFOLD_BACKEND
    path: str  # the instruction set or the chip, for people to read
    arithmetic: str  # changes whenever the same inputs could give other bits, so it keys stored pages
    device: torch.device
    threads: int

    @abstractmethod
    def new_weight(self, format: WeightFormat, rows: int, columns: int, stack: int = 1) -> Weight:
        """Room for a weight, to be filled by `write_rows`."""

    @contextmanager
    def using_memory(self, ready: ReadyZeros | None) -> Iterator[None]:
        """Inside this, `new_weight` may take its room from `ready`."""
        yield

    def finish_model(self) -> None:  # noqa: B027
        """Say that this thread's later weights belong to another model, whose memory is freed apart."""

    @abstractmethod
    def write_rows(self, weight: Weight, block: Tensor | Quantized, start: int = 0, index: int = 0) -> None:
        """Fill rows from `start` of matrix `index`. Float [n, columns] rows get `formats.weights.quantize`'s codes.

        `start` is a multiple of `ROW_BLOCK`, and so is n unless the block ends the matrix.
        """

    def write_packed(
        self, weight: Weight, packing: Packing, planes: Sequence[Bytes], rows: Tensor, start: int = 0, index: int = 0
    ) -> bool:
        """As `write_rows`, straight from the rows that int64 `rows` names in a file's planes, each [rows, bytes].

        Scales that are not finite are an error. Returns False, having done nothing, if they must be unpacked first.
        """
        return False

    @abstractmethod
    def read_rows(self, weight: Weight, start: int = 0, stop: int | None = None, index: int = 0) -> Quantized:
        """Rows `start:stop` of matrix `index`, on `device`. `start` is a multiple of `ROW_BLOCK`."""

    @abstractmethod
    def compile(self, instructions: Sequence[Instruction]) -> Program:
        """Prepare instructions for many runs. The program keeps their tensors alive."""

    def run(self, instructions: Sequence[Instruction], rows: int, batches: Sequence[AnyBatch] = ()) -> None:
        """Run instructions once."""
        self.compile(instructions)(rows, batches)

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        """A weight from a whole float matrix [rows, columns], or a stack of them."""
        stack = matrix if matrix.dim() == 3 else matrix[None]
        weight = self.new_weight(format, stack.shape[1], stack.shape[2], len(stack))
        for index, rows in enumerate(stack):
            self.write_rows(weight, rows, index=index)
        return weight


def check_rows(weight: Weight, block: Quantized) -> None:
    """Refuse rows that were not made for a weight."""
    if block.format != weight.format:
        raise KvfoldError(f"the rows are in {block.format}, but the weight is in {weight.format}")
    if block.columns != weight.columns:
        raise KvfoldError(f"the rows have {block.columns} columns, but the weight has {weight.columns}")
