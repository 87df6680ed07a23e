"""What the rest of kvfold asks of a model's files, whatever their format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from kvfold.kernels.backend import Backend
from kvfold.models.compute.head_spec import HeadSpec
from kvfold.models.compute.matrix import Named
from kvfold.models.compute.pooling import Pooling
from kvfold.models.files.tower_names import TowerFiles
from kvfold.models.storage.mapped import Watch


@runtime_checkable
class ModelFiles(Protocol):
    """Every answer is in the terms of a transformers checkpoint. Each method downloads only what it needs."""

    def config(self) -> Mapping[str, Any]:
        """The fields of config.json."""

    def generation_config(self) -> Mapping[str, Any]:
        """The fields of generation_config.json, if there are any."""

    def tokenizer_files(self) -> Mapping[str, bytes]:
        """The tokenizer's files by name. Empty if the model has no tokenizer."""

    def pooling(self) -> Pooling | None:
        """How the model embeds a text, if its files say."""

    def own_weights(self) -> str | None:
        """What to call weights that are already quantized, such as "Q4_K_M". None for a float checkpoint."""

    def paths(self) -> list[Path]:
        """The files that the weights are read from."""

    def watch(self) -> Watch:
        """On those files, from before they were first read."""

    def tensors(self, backend: Backend | None) -> Mapping[str, Named]:
        """By checkpoint name. They stay in their mapped files, but a converted model's are packed for any `backend`."""

    def tower(self) -> TowerFiles | None:
        """What reads images for the model, if it has that."""

    def head_tensors(self, spec: HeadSpec) -> Mapping[str, Named]:
        """Those of the model's own draft head, if it has one. A fault in them does not affect `tensors`."""
