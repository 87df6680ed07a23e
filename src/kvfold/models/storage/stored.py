"""A matrix that a file holds already quantized. Nothing is read until a block of its rows is asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvfold.formats.catalog import Element
from kvfold.formats.packing import Bytes, Packing
from kvfold.formats.weight_format import F32, WeightFormat
from kvfold.formats.weights import Quantized


@dataclass(frozen=True, eq=False)
class PackedReader:
    """A `StoredMatrix.read` that also says where the rows lie, so that a back end can take them from there."""

    unpack_rows: Callable[[Tensor], Quantized]  # takes the planes' rows
    packing: Packing
    planes: tuple[Bytes, ...]  # each [rows, bytes]
    order: Tensor | None = None  # int64: for each of the matrix's rows, its row in the planes

    def locate(self, rows: Tensor) -> Tensor:
        # PyTorch would wake its threads for this, and they would spin against those of the back end.
        return rows if self.order is None else torch.from_numpy(self.order.numpy()[rows.numpy()])

    def __call__(self, rows: Tensor) -> Quantized:
        return self.unpack_rows(self.locate(rows))


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """It stands where a checkpoint would have a float tensor of `shape`: [rows, columns], or a stack of those."""

    format: WeightFormat
    shape: tuple[int, ...]
    read: Callable[[Tensor], Quantized]  # takes int64 [n]: rows, counted straight through a stack
    input_order: Tensor | None = None  # int32 [columns]: column c multiplies channel `input_order[c]` of the input

    def take_rows(self, rows: Tensor) -> "StoredMatrix":
        """The matrix, or the stack, of the rows that int64 `rows` names: [n], or [matrices, n]."""
        flat, shape = rows.flatten(), (*rows.shape, self.shape[-1])
        if isinstance(self.read, PackedReader):
            return replace(self, shape=shape, read=replace(self.read, order=self.read.locate(flat)))
        return replace(self, shape=shape, read=lambda chosen: self.read(flat[chosen]))

    def row_numbers(self) -> Tensor:
        """int64, shaped as the rows are. Slice or permute these, and give them to `take_rows`."""
        return torch.arange(torch.Size(self.shape[:-1]).numel()).view(self.shape[:-1])

    def scaled(self, factors: Tensor) -> "StoredMatrix":
        """Each matrix of the stack times its number in float32 `factors`. Codes are kept, under wider scales."""
        format = F32 if self.format.group is None else replace(self.format, scales=Element.F32)
        names = ("codes",) if format.group is None else ("scales", "offsets")

        def read(rows: Tensor) -> Quantized:
            found, by_row = self.read(rows), factors[rows // self.shape[-2], None]
            floats = {name: each.float() * by_row for name in names if (each := getattr(found, name)) is not None}
            return replace(found, format=format, **floats)

        return replace(self, format=format, read=read)

    def dequantize(self) -> Tensor:
        """float32, of `shape`."""
        return self.floats(self.row_numbers().flatten()).reshape(self.shape)

    def floats(self, rows: Tensor) -> Tensor:
        """float32 [n, columns]: the rows that int64 `rows` names, with their columns in the input's own order."""
        numbers = self.read(rows).dequantize()
        if self.input_order is None:
            return numbers
        return torch.empty_like(numbers).index_copy_(1, self.input_order.long(), numbers)
