"""A checkpoint's matrix in packed form, and the filling of it a block of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats.weight_format import WeightFormat
from kvfold.formats.weights import Quantized, finite
from kvfold.kernels.backend import Backend
from kvfold.kernels.weight import ROW_BLOCK, Weight
from kvfold.models.storage.mappings import MAPPINGS
from kvfold.models.storage.stored import PackedReader, StoredMatrix

BLOCK_WEIGHTS = 2**20  # bounds what a back end, or calibration, holds in float32 at once
PACKED_WEIGHTS = 2**25  # in one call that makes no copy: enough for many threads, and still soon over on Ctrl-C
Unpacked = Tensor | StoredMatrix  # a matrix, or a stack of them, as a file holds it
Prepare = Callable[[Tensor, WeightFormat], Tensor | Quantized]  # from a block of float rows to what is written


@dataclass(frozen=True, eq=False)
class Matrix:
    """y = (x * input_scale)[:, input_order] @ concat(parts).T. Each part is a run of rows, with its own format."""

    parts: tuple[Weight, ...]
    input_scale: Tensor | None = None  # float32 [columns]
    input_order: Tensor | None = None  # int32 [columns], a permutation

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def buffers(self) -> list[Tensor]:
        vectors = [vector for vector in (self.input_scale, self.input_order) if vector is not None]
        return [part.data for part in self.parts] + vectors

    def dequantize(self, backend: Backend, index: int = 0) -> Tensor:
        """float32 [rows, columns]: the plain matrix that entry `index` of the stack stands for."""
        rows = torch.cat([backend.read_rows(part, index=index).dequantize() for part in self.parts])
        if self.input_order is not None:
            rows = rows[:, self.input_order.argsort()]
        return rows if self.input_scale is None else rows * self.input_scale


@dataclass(frozen=True, eq=False)
class Parts:
    """A matrix that a file holds as a tensor for each of its entry's `part_shapes`, each in its own format."""

    parts: tuple[Unpacked, ...]


Named = Matrix | Unpacked | Parts  # what a checkpoint's name may stand for


def is_order(order: Tensor, columns: int) -> bool:
    """Whether it names each column once."""
    return not order.is_floating_point() and torch.equal(order.cpu().long().sort().values, torch.arange(columns))


def row_blocks(rows: int, columns: int, weights: int | None = None) -> Iterator[slice]:
    step = max((weights or BLOCK_WEIGHTS) // columns // ROW_BLOCK, 1) * ROW_BLOCK
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def float_rows(matrix: Unpacked, block: slice) -> Tensor:
    """Some rows of [rows, columns]."""
    if isinstance(matrix, Tensor):
        return matrix[block].detach().contiguous()
    rows = torch.arange(block.start, block.stop)
    return (
        matrix.read(rows).codes if matrix.format.group is None and matrix.input_order is None else matrix.floats(rows)
    )


def stored_blocks(matrix: StoredMatrix) -> Iterator[Quantized]:
    """Every row in order, a block at a time."""
    for block in row_blocks(prod(matrix.shape[:-1]), matrix.shape[-1]):
        yield matrix.read(torch.arange(block.start, block.stop))


def pack_weight(
    backend: Backend, format: WeightFormat, stack: Sequence[Unpacked], prepare: Prepare = lambda rows, _: rows
) -> Weight:
    """Quantize matrices [rows, columns] of one shape, with no float copy larger than a block."""
    rows, columns = stack[0].shape
    weight = backend.new_weight(format, rows, columns, len(stack))
    for index, matrix in enumerate(stack):
        for block in row_blocks(rows, columns):
            backend.write_rows(weight, prepare(float_rows(matrix, block), format), block.start, index)
            _note_read(matrix, block)
    return weight


def keep_weight(backend: Backend, stack: Sequence[StoredMatrix]) -> Weight:
    """Move matrices [rows, columns] of one shape and format into a back end, with their own codes."""
    rows, columns = stack[0].shape
    weight = backend.new_weight(stack[0].format, rows, columns, len(stack))
    for index, matrix in enumerate(stack):
        for block in row_blocks(rows, columns, PACKED_WEIGHTS):
            _keep_rows(backend, weight, matrix, block, index)
            _note_read(matrix, block)
    return weight


def _keep_rows(backend: Backend, weight: Weight, matrix: StoredMatrix, rows: slice, index: int) -> None:
    read, numbers = matrix.read, torch.arange(rows.start, rows.stop)
    if isinstance(read, PackedReader) and backend.write_packed(
        weight, read.packing, read.planes, read.locate(numbers), rows.start, index
    ):
        return
    for block in row_blocks(len(numbers), weight.columns):
        quantized = read(numbers[block])
        for floats in (quantized.scales, quantized.offsets):
            if floats is not None:
                finite(floats)
        backend.write_rows(weight, quantized, rows.start + block.start, index)


def _note_read(matrix: Unpacked, rows: slice) -> None:
    bits = 8 * matrix.itemsize if isinstance(matrix, Tensor) else matrix.format.bits
    MAPPINGS.note_read((rows.stop - rows.start) * matrix.shape[-1] * bits // 8)


def pack_matrix(backend: Backend, matrix: Tensor, parts: Sequence[tuple[int, WeightFormat]]) -> Matrix:
    """Quantize float [rows, columns], or a stack of them, as runs of (row count, format)."""
    runs = split_runs(matrix, [rows for rows, _ in parts])
    return Matrix(tuple(pack_weight(backend, format, run) for (_, format), run in zip(parts, runs, strict=True)))


def split_runs(matrix: Unpacked, rows: Sequence[int]) -> list[Sequence[Unpacked]]:
    """[rows, columns], or a stack of them -> for each run of rows, its view in each matrix of the stack."""
    return select_runs(matrix, [slice(start, stop) for start, stop in pairwise(accumulate(rows, initial=0))])


def select_runs(matrix: Unpacked, runs: Sequence[slice]) -> list[Sequence[Unpacked]]:
    """The same, for any slices of the rows."""
    if isinstance(matrix, Tensor):
        return [(matrix if matrix.dim() == 3 else matrix[None])[:, run].unbind() for run in runs]
    stack = matrix.row_numbers().view(-1, matrix.shape[-2])
    return [[matrix.take_rows(numbers[run]) for numbers in stack] for run in runs]


def unstack(matrices: Unpacked) -> Sequence[Unpacked]:
    """Each matrix of a stack, or a lone matrix."""
    return select_runs(matrices, [slice(None)])[0]


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which tensor, or which `File`, an error is about."""
    try:
        yield
    except KvfoldError as error:
        raise KvfoldError(name, ": ", *error.args) from error
