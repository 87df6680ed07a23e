"""Runs a draft head. States pass in and out as NumPy arrays, since PyTorch would wake its threads to copy them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvfold.kernels.backend import Program
from kvfold.kernels.batch import AnyBatch
from kvfold.models.compute.decoder import Floats, Ints, on_host
from kvfold.models.compute.head_spec import HeadSpec
from kvfold.models.compute.model import Model


class HeadDecoder:
    def __init__(self, head: Model, model: Model, max_rows: int) -> None:
        assert isinstance(head.spec, HeadSpec)
        self.max_rows, self._model = max_rows, model
        self._outer, r = model.recorder(max_rows), head.recorder(max_rows)
        r.places |= head.spec.borrowed_places(model.spec)
        embedding = replace(model.spec, layer_inputs=None).record_embedding(self._outer)
        self._positions, self._states = r.positions, r.buffer("states", model.spec.hidden)
        self._results = head.spec.record_guess(r, model.spec.residual(self._outer), self._states)
        self._guess = model.backend.compile(embedding + r.take())

    def forward(
        self, tokens: Ints, positions: Ints, states: Sequence[Floats], batches: Sequence[AnyBatch]
    ) -> tuple[Floats, Floats]:
        """As `HeadSpec.record_guess`, with a row for each token. The next call overwrites the results."""
        fill(self._outer.ids, tokens)
        fill(self._positions, positions)
        fill(self._states, states)
        self._guess(len(tokens), batches)
        features, following = (on_host(buffer, len(tokens)) for buffer in self._results)
        return features, following

    def finish(self, residuals: Sequence[Floats]) -> Floats:
        """The hidden states for rows of `Decoder.residuals`, in a model whose tail does not attend."""
        fill(self._model.spec.residual(self._outer), residuals)
        self._tail(len(residuals))
        return on_host(self._states, len(residuals)).copy()

    @cached_property
    def _tail(self) -> Program:
        spec = self._model.spec
        tail = spec.record_tail(self._outer)
        return self._model.backend.compile(tail + spec.record_final_norm(self._outer, self._states))


def fill(buffer: Tensor, rows: Ints | Sequence[Floats] | Floats) -> None:
    """Write the first rows of a buffer on any device."""
    if buffer.is_cpu:
        buffer.numpy()[: len(rows)] = rows
    else:
        buffer[: len(rows)].copy_(torch.from_numpy(np.array(rows)))
