"""The decoder: one program over preallocated buffers for a step's tokens, and another for the rows sampled."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.kernels.backend import Program
from kvfold.kernels.batch import AnyBatch, Batch
from kvfold.kernels.instructions import Attend
from kvfold.models.compute.matrix import Unpacked
from kvfold.models.compute.model import Model
from kvfold.models.compute.recorder import Sight

Ints = Sequence[int] | NDArray[np.integer[Any]]
Floats = NDArray[np.float32]


class ImageRows(NamedTuple):
    """A run of a step's rows that comes from an image."""

    first: int
    embeddings: Floats
    places: NDArray[np.int64]  # [3, rows], as `Recorder.image_buffers` has them


class Decoder:
    """Runs steps of up to `max_rows` tokens, one step at a time. Results are views that the next call overwrites.

    Ask for them before the cache changes again: the model's tail may read the step's pages.
    """

    def __init__(self, model: Model, max_rows: int, spare_rows: int = 0) -> None:
        """`spare_rows` more are for a step that has to reach the end of an image."""
        self.model, self.max_rows, self._capacity = model, max_rows, max_rows + spare_rows
        spec, r = model.spec, model.recorder(self._capacity)
        self._recorder, self._seeing = r, dict[Sight, tuple[Program, Program]]()
        embedding, self._body = spec.record_embedding(r), spec.record_body(r)
        self._step = model.backend.compile([*embedding, *self._body])
        self._ids, self._positions, self._residual = Input(r.ids), Input(r.positions), spec.residual(r)
        self._lookups, self._rows = r.lookups, 0
        self._layer_inputs = None if spec.layer_inputs is None else spec.layer_inputs.buffer(r)
        self._carried = spec.carried(r)
        self._batches: Sequence[AnyBatch] = ()
        self._head = _Head(model, self._carried, 1)
        self._sampled: Ints = ()

    def forward(self, token_ids: Ints, positions: Ints, batches: Sequence[AnyBatch]) -> None:
        """Run tokens through the layers, adding them to the cache. `batches` has one batch for each cache group."""
        self._begin(len(token_ids), positions, batches)
        self._take(token_ids)
        self._step(self._rows, batches)

    def forward_images(
        self, token_ids: Ints, positions: Ints, batches: Sequence[AnyBatch], images: Sequence[ImageRows], sight: Sight
    ) -> None:
        """As `forward`, which gives the same bits for the rows of text. To a layer's table, an image is padding."""
        if sight not in self._seeing:
            spec, r, backend = self.model.spec, self._recorder.seeing(sight), self.model.backend
            tokens = backend.compile(spec.record_tokens(r))
            self._seeing[sight] = tokens, backend.compile([*spec.record_layer_inputs(r), *spec.record_body(r)])
        self._begin(len(token_ids), positions, batches)
        ids, places = np.array(token_ids), np.zeros((3, self._rows), np.int64)
        for first, embeddings, own in images:
            ids[first : first + len(embeddings)] = self.model.config.get("pad_token_id") or 0
            places[:, first : first + len(embeddings)] = own
        self._take(ids.tolist())
        for buffer, values in zip(self._recorder.image_buffers(), places, strict=True):
            Input(buffer).write(values)
        embed, rest = self._seeing[sight]
        embed(self._rows)
        for first, embeddings, _ in images:
            to_device(self._residual[first:], embeddings)
        rest(self._rows, batches)

    def forward_embeddings(
        self, embeddings: Tensor, positions: Ints, batches: Sequence[AnyBatch], layer_inputs: Tensor | None = None
    ) -> None:
        """As `forward`, from float [rows, hidden] in place of the embedding's rows.

        A model whose layers have inputs of their own needs those too, as float [rows, layers, width].
        """
        if self._layer_inputs is not None and layer_inputs is None:
            raise KvfoldError("this model's layers have inputs of their own, which need the token ids")
        if embeddings.shape[1:] != (self.model.spec.hidden,):
            raise KvfoldError(f"embeddings must be [rows, {self.model.spec.hidden}], not {list(embeddings.shape)}")
        self._begin(len(embeddings), positions, batches)
        self._residual[: self._rows] = embeddings.detach()
        if self._layer_inputs is not None and layer_inputs is not None:
            self._layer_inputs[: self._rows] = layer_inputs.detach()
        self._step_from_embeddings(self._rows, batches)

    def hidden_states(self, rows: Ints) -> Tensor:
        """float32 [len(rows), hidden]: those rows of the last step, after the final norm."""
        return self._select(rows).hidden_states(len(rows))

    def logits(self, rows: Ints) -> Tensor:
        """float32 [len(rows), vocab] for those rows of the last step."""
        return self._select(rows).logits(len(rows))

    def sampled_states(self) -> dict[int, Floats]:
        """Copies of the hidden states of the rows whose logits were last asked for. The tail is not run again."""
        return dict(zip(self._sampled, self._head.finished_states(len(self._sampled)).copy(), strict=True))

    def residuals(self) -> Floats:
        """[rows, hidden]: all the rows of the last step, as they were before the tail."""
        return on_host(self._residual, self._rows)

    @cached_property
    def _step_from_embeddings(self) -> Program:
        return self.model.backend.compile(self._body)

    def _begin(self, rows: int, positions: Ints, batches: Sequence[AnyBatch]) -> None:
        if not 0 < rows == len(positions) <= self._capacity:
            raise KvfoldError(
                f"a step takes 1 to {self.max_rows} tokens, each with a position, not {rows} and {len(positions)}"
            )
        self._rows, self._batches, self._sampled = rows, batches, ()
        self._positions.write(positions)

    def _take(self, token_ids: Ints) -> None:
        low, high, vocab = min(token_ids), max(token_ids), self.model.spec.vocab
        if low < 0 or high >= vocab:
            raise KvfoldError(f"token id {low if low < 0 else high} is outside the vocabulary of {vocab:,}")
        self._ids.write(token_ids)
        for table, rows in self._lookups:
            look_up(table, token_ids, rows)

    def _select(self, rows: Ints) -> "_Head":
        if len(rows) > self._head.capacity:  # on a GPU, logits for all of `max_rows` would take real memory
            self._head = _Head(self.model, self._carried, 1 << (len(rows) - 1).bit_length())
        self._head.gather(rows, self._rows, self._batches)
        self._sampled = rows
        return self._head


def on_host(buffer: Tensor, rows: int) -> Floats:
    """A buffer's first rows. On the CPU they are a view."""
    return buffer.numpy()[:rows] if buffer.is_cpu else buffer[:rows].cpu().numpy()


def to_device(buffer: Tensor, rows: Floats) -> None:
    """Fill a buffer's first rows."""
    if buffer.is_cpu:
        buffer.numpy()[: len(rows)] = rows
    else:
        buffer[: len(rows)] = torch.from_numpy(np.ascontiguousarray(rows))


def look_up(table: Unpacked, token_ids: Ints, out: Tensor) -> None:
    """Fill a buffer from a table on the host."""
    picks = token_ids
    if not isinstance(table, Tensor):
        rows, picks = torch.tensor(token_ids, dtype=torch.int64), range(len(token_ids))
        is_float = table.format.group is None and table.input_order is None
        table = table.read(rows).codes if is_float else table.floats(rows)
    if out.is_cpu:
        for row, pick in enumerate(picks):  # all at once, PyTorch would wake its threads, to fight with ours
            out[row] = table[pick]
    else:
        out[: len(picks)] = table[list(picks)]


class Input:
    """An int32 buffer that is filled through numpy, which is several times quicker than PyTorch at this size."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._array = buffer.numpy() if buffer.is_cpu else None

    def write(self, values: Ints) -> None:
        if self._array is None:
            self._buffer[: len(values)].copy_(_pinned(values), non_blocking=True)
        else:
            self._array[: len(values)] = values


def _pinned(values: Ints) -> Tensor:
    """A copy to a GPU from ordinary memory would wait for all the work queued before it."""
    return torch.from_numpy(np.array(values, np.int32)).pin_memory()


class _Head:
    """The model's tail and its output head, for up to `capacity` rows picked from the buffers that a step left."""

    def __init__(self, model: Model, sources: list[Tensor], capacity: int) -> None:
        spec, r = model.spec, model.recorder(capacity)
        tail = spec.record_tail(r)
        self.capacity = capacity
        self._copies = list(zip(sources, spec.carried(r), strict=True))
        self._arrays = [(a.numpy(), b.numpy()) for a, b in self._copies] if r.positions.is_cpu else None
        self._attends = any(isinstance(instruction, Attend) for instruction in tail)
        self._batches: Sequence[AnyBatch] = ()
        self._normed = r.buffer("final states", spec.hidden)
        self._logits = r.buffer("logits", spec.vocab)
        self._views: dict[int, Tensor] = {}
        norm = spec.record_final_norm(r, self._normed)
        self._norm, self._norm_alone = model.backend.compile(tail + norm), model.backend.compile(norm)
        self._project = model.backend.compile(tail + spec.record_head(r, self._logits))

    def gather(self, rows: Ints, available: int, batches: Sequence[AnyBatch]) -> None:
        if self._arrays is None:
            indices = _pinned(rows).to(self._logits.device, non_blocking=True)
            for source, picked in self._copies:
                picked[: len(rows)] = source[:available][indices]
        else:  # PyTorch would wake its threads, to fight with ours
            for array, picked_array in self._arrays:
                for index, row in enumerate(rows):
                    picked_array[index] = array[:available][row]
        if self._attends and len(rows):
            chosen = np.array(rows, np.int32)
            self._batches = [batch.of_rows(chosen) if isinstance(batch, Batch) else batch for batch in batches]

    def hidden_states(self, count: int) -> Tensor:
        if count:
            self._norm(count, self._batches)
        return self._normed[:count]

    def finished_states(self, count: int) -> Floats:
        """For rows that have been through the tail already."""
        if count:
            self._norm_alone(count)
        return on_host(self._normed, count)

    def logits(self, count: int) -> Tensor:
        if count:
            self._project(count, self._batches)
        if count not in self._views:  # a step leaves the CPU's caches cold, and slicing then takes 50 microseconds
            self._views[count] = self._logits[:count]
        return self._views[count]
