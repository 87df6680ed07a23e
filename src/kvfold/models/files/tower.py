"""From a model's files to its vision tower."""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

from kvfold.formats.weight_format import INT8, WeightFormat, weight_format
from kvfold.kernels.backend import Backend
from kvfold.models.compute.model import Weights, contents
from kvfold.models.compute.tower import Tower
from kvfold.models.config import Config
from kvfold.models.families.towers import TOWERS
from kvfold.models.files.builder import pack_sources
from kvfold.models.files.matching import match
from kvfold.models.files.tower_names import TowerFiles, shaped
from kvfold.models.storage.fingerprint import fingerprint
from kvfold.models.storage.mappings import MAPPINGS

_BYTES_A_CHANNEL = 80  # of one patch, in all of a run's buffers


class TowerPlan:
    """A tower whose tensors have been checked, and are still in their files. It is never held in fewer than 8 bits."""

    def __init__(self, files: TowerFiles, text_config: Mapping[str, Any], weights: str | None) -> None:
        read, self._files = TOWERS[files.config["model_type"]], files
        self.spec = read(Config(files.config), Config(files.processor, "preprocessor_config.json"), Config(text_config))
        self._format: WeightFormat = weight_format(weights) if weights in ("f32", "bf16") else INT8
        self._tensors = shaped(files, self.spec)
        self._sources = match(self.spec.entries, dict(self._tensors), ())

    @property
    def nbytes(self) -> int:
        """With the buffers for its largest view."""
        spec = self.spec
        buffers = _BYTES_A_CHANNEL * spec.hidden * spec.merge**2 * spec.most_tokens
        return buffers + sum(entry.nbytes(self._format) for entry in spec.entries)

    @cached_property
    def fingerprint(self) -> str:
        """It changes with anything that decides what the tower makes of a view."""
        spec = self.spec
        description = (
            f"{spec.pixels} {spec.branches} {spec.projector} {spec.rope} {spec.merge} {spec.sight} {self._format}"
        )
        tensors = chain.from_iterable(contents(self._tensors[entry.name]) for entry in spec.entries)
        self._files.watch.check()
        digest = fingerprint(description, tensors, self._files.watch.stamps)
        MAPPINGS.let_go()
        return digest

    def load(self, backend: Backend) -> Tower:
        self._files.watch.check()
        tensors, _ = pack_sources(self._sources, backend, self._format)
        self._files.watch.check()
        return Tower(self.spec, Weights(backend=backend, weights=self._format.name, tensors=tensors, absorbed={}))
