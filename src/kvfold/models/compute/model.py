"""A model whose weights a back end holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from kvfold.formats.planes import fields
from kvfold.kernels.backend import Backend
from kvfold.kernels.weight import Weight
from kvfold.models.compute.entries import AbsorbedEntry, Entry, FloatEntry, MatrixEntry, TableEntry
from kvfold.models.compute.matrix import Matrix, Named, Unpacked, stored_blocks
from kvfold.models.compute.recorder import Recorder
from kvfold.models.compute.spec import ModelSpec
from kvfold.models.storage.fingerprint import Stamp, fingerprint
from kvfold.models.storage.mapped import Watch
from kvfold.models.storage.stored import StoredMatrix


@dataclass(frozen=True, eq=False, kw_only=True)
class Weights:
    """A `Store`. It is read-only, so any number of programs can share one."""

    backend: Backend
    weights: str  # the format's name, or any label for weights that were kept as a file held them
    # By checkpoint name. Small ones are float32. A tied head is absent, and `kv_b_proj` is just as it was given.
    tensors: Mapping[str, Named] = field(repr=False)
    absorbed: Mapping[str, tuple[Weight, Weight]] = field(repr=False)  # for each `kv_b_proj`: W_UK transposed, and W_UV
    watch: Watch | None = field(default=None, repr=False)  # on the files, if a table is still read from them

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def matrix(self, entry: MatrixEntry) -> Matrix:
        matrix = self.tensors[entry.name]
        assert isinstance(matrix, Matrix)
        return matrix

    def floats(self, entry: FloatEntry) -> Tensor:
        tensor = self.tensors[entry.name]
        assert isinstance(tensor, Tensor)
        return tensor

    def table(self, entry: TableEntry) -> Unpacked:
        table = self.tensors[entry.name]
        assert isinstance(table, Tensor | StoredMatrix)
        return table if self.watch is None else self.watch.guard(table)

    def stacks(self, entry: AbsorbedEntry) -> tuple[Weight, Weight]:
        return self.absorbed[entry.name]


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(Weights):
    spec: ModelSpec
    config: Mapping[str, Any] = field(repr=False)  # the fields that `spec` was read from
    eos_ids: frozenset[int] = frozenset()  # of the config and the generation config; the tokenizer may have another
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    opening: Sequence[Mapping[str, Any]] = ()  # the messages that its Modelfile puts before every chat
    stamps: tuple[Stamp, ...] = ()  # of the files, if they alone determine the weights

    @cached_property
    def weight_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest that changes with any weight, its format, or any config field that affects the logits."""
        packed = [part for item in self.tensors.values() if isinstance(item, Matrix) for part in item.parts]
        formats = [part.format for part in packed]
        formats += [
            table.format for entry in self.tables if isinstance(table := self.tensors[entry.name], StoredMatrix)
        ]
        description = f"{self.spec!r} {formats} {self.backend.arithmetic}"
        tables = (contents(self.table(entry)) for entry in self.tables)
        return fingerprint(description, chain(self.buffers(), *tables), self.stamps)

    def buffers(self) -> Iterator[Tensor]:
        """The memory that the weights take."""
        return chain.from_iterable(map(self._buffers, self.spec.outline.entries))

    def sizes(self) -> dict[str, int]:
        """The bytes that each entry takes."""
        return {entry.name: sum(each.nbytes for each in self._buffers(entry)) for entry in self.spec.outline.entries}

    def _buffers(self, entry: Entry) -> list[Tensor]:
        if isinstance(entry, MatrixEntry):
            return self.matrix(entry).buffers()
        if isinstance(entry, AbsorbedEntry):
            return [weight.data for weight in self.stacks(entry)]
        return [self.floats(entry)] if isinstance(entry, FloatEntry) else []

    @property
    def tables(self) -> list[TableEntry]:
        return [entry for entry in self.spec.outline.entries if isinstance(entry, TableEntry)]

    def recorder(self, rows: int) -> Recorder:
        return Recorder(self, rows, self.spec.stated_context)


def contents(table: Unpacked) -> Iterator[Tensor]:
    if isinstance(table, Tensor):
        yield table
    else:
        for block in stored_blocks(table):
            yield from fields(block).values()
