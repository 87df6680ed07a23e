"""Runs a vision tower on one view of an image at a time.

Attention does not care about the order of patches, so those of each token are put next to each other from the start.
"""

from math import isqrt

import numpy as np
from numpy.typing import NDArray

from kvfold.models.compute.blocks.encoder import spans
from kvfold.models.compute.decoder import Floats, Input, on_host, to_device
from kvfold.models.compute.model import Weights
from kvfold.models.compute.recorder import Recorder
from kvfold.models.compute.tower_spec import TowerSpec

_Coordinates = NDArray[np.int64]


class Tower:
    def __init__(self, spec: TowerSpec, weights: Weights) -> None:
        self._spec, self.weights = spec, weights
        self._table, *self._standard = (each.cpu().numpy() for each in spec.host_tensors(Recorder(weights, 0, 0)))

    def __call__(self, pixels: NDArray[np.uint8]) -> Floats:
        """[height, width, 3] -> [tokens, the text model's hidden size]. Its large buffers last only for this."""
        spec, backend = self._spec, self.weights.backend
        patch, merge = spec.patch, spec.merge
        height, width = pixels.shape[0] // patch, pixels.shape[1] // patch
        rows, order = height * width, np.arange(height * width).reshape(-1, merge, width // merge, merge).swapaxes(1, 2)
        ys, xs = np.divmod(order.ravel(), width)
        pixels = pixels[: height * patch, : width * patch]
        scaled = (pixels * np.float32(1 / 255) - np.array(spec.pixels.mean, np.float32)) / np.array(
            spec.pixels.deviation, np.float32
        )
        patches = scaled.reshape(height, patch, width, patch, 3).transpose(0, 2, 4, 1, 3)[ys, xs]

        r = Recorder(self.weights, rows, 0)
        to_device(spec.patches(r), patches.reshape(rows, -1))
        to_device(spec.residual(r), self._positions(ys, xs, height, width))
        Input(spans(r)).write(np.tile([0, rows], (rows, 1)))
        if spec.rope is not None:
            for buffer, values in zip(spec.rope.buffers(r), spec.rope.turns(ys, xs), strict=True):
                to_device(buffer, values)
        backend.run(spec.record(r), rows)

        squares = on_host(spec.residual(r), rows).reshape(-1, merge * merge, spec.hidden)
        merged = squares.mean(axis=1) * spec.pool_scale if spec.pool_scale else squares.reshape(len(squares), -1)
        if self._standard:
            merged = (merged - self._standard[0]) * self._standard[1]
        r = Recorder(self.weights, len(merged), 0)
        to_device(spec.merged(r), merged)
        backend.run(spec.record_projector(r), len(merged))
        return on_host(spec.tokens(r), len(merged))

    def _positions(self, ys: _Coordinates, xs: _Coordinates, height: int, width: int) -> Floats:
        """A square table is stretched over a grid of any other shape."""
        if self._table.ndim == 3:
            summed: Floats = self._table[0, xs] + self._table[1, ys]
            return summed
        table = self._table.reshape(side := isqrt(len(self._table)), side, -1)
        return _stretched(_stretched(table, height).swapaxes(0, 1), width)[xs, ys]


def _stretched(table: Floats, length: int) -> Floats:
    """Along its first axis, linearly, with the ends in place."""
    if length == len(table):
        return table
    places = np.linspace(0, len(table) - 1, length)
    before, share = places.astype(int), (places % 1).astype(np.float32)[:, None, None]
    stretched: Floats = table[before] * (1 - share) + table[np.minimum(before + 1, len(table) - 1)] * share
    return stretched
