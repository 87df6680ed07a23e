"""Draft heads in files: the one inside a Qwen3.5 checkpoint, and Gemma 4's assistant, which has files of its own."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from kvfold.formats.weight_format import WEIGHT_FORMATS
from kvfold.models.compute.head_spec import ORDERING, HeadSpec
from kvfold.models.compute.matrix import Named
from kvfold.models.compute.model import Model
from kvfold.models.families import parse_assistant, qwen3_5
from kvfold.models.files.builder import build_model
from kvfold.models.files.checkpoint import head_files
from kvfold.models.files.gguf.names import parts_of
from kvfold.models.files.hub import cached_repos, snapshots
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.loader import DEFAULT_WEIGHTS
from kvfold.models.files.matching import match_entries
from kvfold.models.files.source import CONFIG, WEIGHT_FILES
from kvfold.models.progress import Progress
from kvfold.models.storage.mapped import Watch

_GEMMA4 = re.compile(r"gemma-4-(e\d+b|\d+b(-a\d+b)?)-it", re.I)
_DRAFT_FILE = re.compile(r"^mtp-|assistant", re.I)


@dataclass(frozen=True)
class FoundHead:
    """A head whose names and shapes have been checked, and whose weights are still in their mapped files."""

    spec: HeadSpec
    tensors: Mapping[str, Named]
    watch: Watch

    def __post_init__(self) -> None:
        match_entries({}, self.tensors, self.spec)

    def load(self, model: Model, progress: Progress | None = None) -> Model:
        """In the model's format, if that has a name. Otherwise quantized weights stay as they are."""
        floats = all(isinstance(tensor, Tensor) for tensor in self.tensors.values())
        weights = model.weights if model.weights in WEIGHT_FORMATS else DEFAULT_WEIGHTS if floats else None
        self.watch.check()
        head = build_model({}, self.tensors, backend=model.backend, weights=weights, progress=progress, spec=self.spec)
        self.watch.check()
        return head


def inner_head(files: ModelFiles, model: Model) -> FoundHead | None:
    """The head in the model's own files, if they have one."""
    if (spec := qwen3_5.head_of(model.spec)) is None:
        return None
    watch = Watch({*files.paths(), *head_files(files.paths()[0])})
    tensors = files.head_tensors(spec)
    return FoundHead(spec, tensors, watch) if tensors else None


def assistant(files: ModelFiles, model: Model) -> FoundHead | None:
    """None if the files are not an assistant's. One that was made for another model is an error."""
    if (spec := parse_assistant(files.config())) is None:
        return None
    spec.borrowed_places(model.spec)
    watch, tensors = files.watch(), dict(files.tensors(None))
    if isinstance(ordering := tensors.get(ORDERING), Tensor):
        tensors[ORDERING] = ordering.float()  # as all small tensors are held, which is exact for ids
    return FoundHead(spec, tensors, watch)


def assistants_on_disk(files: ModelFiles, model: Model) -> Iterator[Path]:
    """What is named as the model's assistant would be: first beside the model, and then in the hub's cache."""
    if not model.spec.family.startswith("gemma4"):
        return
    path = files.paths()[0].absolute()
    own = path.stem if path.suffix.lower() == ".gguf" else path.parent.name
    found = (_GEMMA4.search(part) for part in reversed(path.parts))
    name = next((match[0] for match in found if match), own).lower()
    if path.suffix.lower() == ".gguf":
        for file in sorted([*path.parent.glob("*.gguf"), *path.parent.glob("[Mm][Tt][Pp]/*.gguf")]):
            named = name in file.name.lower() and _DRAFT_FILE.search(file.name)
            if named and file != path and parts_of(file.name)[0] == file.name:
                yield file
    folders = [path.parent.parent / f"{own}-assistant", path.parent / f"{own}-assistant"]
    for repo in cached_repos():
        if repo.lower() == f"google/{name}-assistant":
            folders += snapshots(repo, None)
    for folder in folders:
        if (folder / CONFIG).is_file() and any((folder / weights).is_file() for weights in WEIGHT_FILES):
            yield folder
