"""Scoring a draft head's guess without reading the whole output matrix, which is far larger than the head."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats.weight_format import WEIGHT_FORMATS
from kvfold.kernels import instructions as ins
from kvfold.kernels.weight import ROW_BLOCK
from kvfold.models.compute.decoder import Floats, on_host
from kvfold.models.compute.entries import MatrixEntry
from kvfold.models.compute.head_decoder import fill
from kvfold.models.compute.head_spec import CENTROIDS, ORDERING, Clusters, HeadSpec
from kvfold.models.compute.matrix import Matrix
from kvfold.models.compute.model import Model
from kvfold.models.compute.recorder import Projection
from kvfold.models.compute.spec import EMBEDDING, HEAD

Ids = NDArray[np.intp]
_LEAST_ROWS = 32_768  # of a shortlist
_SHARE = 1 / 32  # of the bytes that the model reads for a token, which a longer shortlist may take
_COPIED_ROWS = 512  # at a time


class Scorer(Protocol):
    def score(self, features: Floats) -> list[tuple[Ids, Floats]]:
        """For each row of [rows, hidden], some tokens and their logits. The next call may overwrite them."""

    def learn(self, tokens: Sequence[int]) -> None:
        """These tokens are in use."""

    def buffers(self) -> Iterable[Tensor]:
        """The memory that it takes beside the head's and the model's."""


def choose_scorer(head: Model, model: Model, max_rows: int) -> Scorer:
    assert isinstance(head.spec, HeadSpec)
    owner = head if head.spec.own_output else model
    output = _matrix(owner, EMBEDDING if owner.spec.tied else HEAD)
    if head.spec.clusters is not None:
        return ClusterScorer(head, output, head.spec.clusters, max_rows)
    affordable = int(_SHARE * bytes_per_token(model) / (head.spec.hidden * 4.5 / 8))
    return Shortlist(owner, output, max(_LEAST_ROWS, affordable // _COPIED_ROWS * _COPIED_ROWS), max_rows)


def bytes_per_token(model: Model) -> float:
    """Of the matrices that a token goes through."""
    sizes, matrices = model.sizes(), (entry for entry in model.spec.outline.entries if isinstance(entry, MatrixEntry))
    return sum(sizes[entry.name] * entry.chosen / (entry.experts or 1) for entry in matrices)


class Shortlist:
    """A 4-bit copy of the output matrix's first `length` rows, or the matrix itself if it has no more.

    Tokenizers number their tokens roughly from the commonest. The last quarter of the list gives way, in turn, to
    tokens that are in use and not on it, so it follows the language and the subject.
    """

    def __init__(self, owner: Model, output: Matrix, length: int, max_rows: int) -> None:
        self._backend, self._ids = owner.backend, np.arange(min(length, output.rows))
        self._listed = np.arange(output.rows) < length
        self._next, self._own = length - 1, length < output.rows
        if self._own:
            self._copy = self._backend.new_weight(WEIGHT_FORMATS["int4"], length, output.parts[0].columns)
            self._source = _Rows(owner, output, _COPIED_ROWS)
            for start in range(0, length, _COPIED_ROWS):
                self._write(start, _COPIED_ROWS)
            output = replace(output, parts=(self._copy,))
        self._product = _Product(owner, output, max_rows)

    def score(self, features: Floats) -> list[tuple[Ids, Floats]]:
        return [(self._ids, row) for row in self._product(features)]

    def learn(self, tokens: Sequence[int]) -> None:
        length, changed = len(self._ids), set()
        for token in tokens:
            if not self._listed[token]:
                self._listed[self._ids[self._next]], self._listed[token] = False, True
                self._ids[self._next] = token
                changed.add(self._next // ROW_BLOCK)
                self._next = (self._next if self._next > length * 3 // 4 else length) - 1
        for block in changed:
            self._write(block * ROW_BLOCK, ROW_BLOCK)

    def buffers(self) -> Iterable[Tensor]:
        return [self._copy.data] if self._own else []

    def _write(self, start: int, count: int) -> None:
        self._backend.write_rows(self._copy, self._source(self._ids[start : start + count]), start)


class ClusterScorer:
    """Scores the tokens of the clusters whose centroids score best."""

    def __init__(self, head: Model, output: Matrix, clusters: Clusters, max_rows: int) -> None:
        ordering = head.tensors[ORDERING]
        assert isinstance(ordering, Tensor)
        self._members = ordering.cpu().numpy().astype(np.intp).reshape(clusters.count, -1)
        if self._members.min() < 0 or self._members.max() >= output.rows:
            raise KvfoldError(f"{ORDERING} names tokens outside the vocabulary of {output.rows:,}")
        if output.input_scale is not None or output.input_order is not None:
            raise KvfoldError("its output matrix has an input scale or act-order, which only a linear can apply")
        self._chosen = clusters.chosen
        self._centroids = _Product(head, _matrix(head, CENTROIDS), max_rows)
        self._rows = _Rows(head, output, clusters.chosen * self._members.shape[1])

    def score(self, features: Floats) -> list[tuple[Ids, Floats]]:
        scored = []
        for row, by_cluster in zip(features, self._centroids(features), strict=True):
            ids = self._members[by_cluster.argpartition(-self._chosen)[-self._chosen :]].ravel()
            rows = self._rows(ids)
            if rows.is_cpu:  # unlike a matrix product, this starts no threads
                scored.append((ids, np.einsum("ij,j->i", rows.numpy(), row)))
            else:
                scored.append((ids, (rows @ torch.from_numpy(row).to(rows.device)).cpu().numpy()))
        return scored

    def learn(self, tokens: Sequence[int]) -> None:
        """Every token is in a cluster already."""

    def buffers(self) -> Iterable[Tensor]:
        return ()


class _Product:
    """[rows, columns] -> [rows, the matrix's rows]."""

    def __init__(self, owner: Model, matrix: Matrix, max_rows: int) -> None:
        r = owner.recorder(max_rows)
        self._x, self._out = r.buffer("x", matrix.parts[0].columns), r.buffer("out", matrix.rows)
        r.linear(self._x, [Projection(HEAD, matrix, None)], self._out)
        self._program = owner.backend.compile(r.take())

    def __call__(self, x: Floats) -> Floats:
        fill(self._x, x)
        self._program(len(x))
        return on_host(self._out, len(x))


class _Rows:
    """Ids -> those rows of a matrix, as floats on its device."""

    def __init__(self, owner: Model, matrix: Matrix, max_rows: int) -> None:
        r, (table,) = owner.recorder(max_rows), matrix.parts
        self._ids, self._out = r.ids, r.buffer("out", table.columns)
        self._program = owner.backend.compile([ins.Embed(table=table, ids=r.ids, out=self._out)])

    def __call__(self, ids: Ids) -> Tensor:
        fill(self._ids, ids)
        self._program(len(ids))
        return self._out[: len(ids)]


def _matrix(owner: Model, module: str) -> Matrix:
    matrix = owner.tensors[f"{module}.weight"]
    assert isinstance(matrix, Matrix)
    return matrix
