"""Runs an encoder on texts that are packed end to end."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from kvfold.models.compute.blocks.encoder import spans
from kvfold.models.compute.decoder import Floats, Input, Ints, on_host
from kvfold.models.compute.encoder_spec import EncoderSpec
from kvfold.models.compute.model import Weights
from kvfold.models.compute.pooling import Dense
from kvfold.models.compute.recorder import Recorder


class PackedEncoder:
    """Runs steps of up to `max_rows` tokens, one step at a time."""

    def __init__(self, spec: EncoderSpec, weights: Weights, max_rows: int) -> None:
        self._spec, r = spec, Recorder(weights, max_rows, spec.max_context)
        self._program, self._residual = weights.backend.compile(spec.record(r)), spec.residual(r)
        self._ids, self._types = Input(r.ids), Input(spec.token_types(r))
        self._positions, self._spans = Input(r.positions), Input(spans(r))
        self.classifier = tuple(
            Dense(matrix.cpu().numpy(), bias.cpu().numpy(), tanh=index == 0)
            for index, (matrix, bias) in enumerate(spec.classifier_weights(r))
        )

    def forward(self, ids: Sequence[Ints], types: Sequence[Ints]) -> list[Floats]:
        """[tokens, hidden] for each text. The next step overwrites them."""
        lengths = np.array([*map(len, ids)])
        ends = lengths.cumsum()
        rows, bounds = int(ends[-1]), np.stack([ends - lengths, ends], axis=1).repeat(lengths, axis=0)
        self._ids.write(np.fromiter(chain(*ids), np.int32, rows))
        self._types.write(np.fromiter(chain(*types), np.int32, rows).clip(max=self._spec.types - 1))
        self._positions.write(np.arange(rows) - bounds[:, 0] + (self._spec.first_position or 0))
        self._spans.write(bounds)
        self._program(rows)
        return np.split(on_host(self._residual, rows), ends[:-1])
