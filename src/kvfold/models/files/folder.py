"""The files of a model that is a folder: a transformers checkpoint, an adapter of one, or a converted model."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from kvfold.errors import File, KvfoldError
from kvfold.kernels.backend import Backend
from kvfold.models.compute.head_spec import HeadSpec
from kvfold.models.compute.matrix import Named
from kvfold.models.compute.pooling import Pooling
from kvfold.models.config import Config, read_json
from kvfold.models.families import parse_assistant
from kvfold.models.families.encoders import ENCODERS
from kvfold.models.families.towers import TOWERS
from kvfold.models.files.adapter import merge_adapter, read_adapter_config
from kvfold.models.files.checkpoint import checkpoint_files, read_checkpoint, read_files, read_head
from kvfold.models.files.container import read_container
from kvfold.models.files.converted import saved_format
from kvfold.models.files.quantized import Scheme, import_tensors, read_scheme
from kvfold.models.files.sentence import read_pooling
from kvfold.models.files.source import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    ModelFolder,
    other_shards,
    shard_set,
)
from kvfold.models.files.spec import parse_spec
from kvfold.models.files.tower_names import TowerFiles, renamed
from kvfold.models.multimodal import head_names, text_config
from kvfold.models.progress import Progress
from kvfold.models.storage.mapped import Watch


class FolderFiles:
    """A `ModelFiles`."""

    def __init__(self, folder: ModelFolder, progress: Progress | None = None, base: ModelFolder | None = None) -> None:
        """`base` stands in for the model that an adapter names."""
        self._given, self._progress = folder, progress
        self._folder = (base or _base_of(folder, progress)) if folder.only_adapts else folder  # which holds the weights

    def config(self) -> Mapping[str, Any]:
        return self._folder.config()

    def generation_config(self) -> Mapping[str, Any]:
        if self._folder.on_hub:
            self._folder.fetch_weights(converted=self._saved is not None)  # it comes with them
        return read_json(self._folder.path / GENERATION_CONFIG, optional=True)

    def tokenizer_files(self) -> Mapping[str, bytes]:
        if self._given is self._folder:
            return _tokenizer_files(self._folder) if self._folder.fetch_tokenizer() else {}
        self._given.fetch_adapter()
        own = _tokenizer_files(self._given)  # a whole tokenizer, or perhaps only a template
        if self._given.has(*VOCABULARY_FILES):
            return own
        return _tokenizer_files(self._folder) | own if self._folder.fetch_tokenizer() else {}

    def pooling(self) -> Pooling | None:
        if self._is_encoder and "ForSequenceClassification" in str(self.config().get("architectures")):
            return None
        if self._is_encoder:  # whose vectors would be wrong without these files, and nothing else would show it
            self._given.need_listing()
        return read_pooling(self._given)

    def own_weights(self) -> str | None:
        return self._saved if self._scheme is None else self._scheme.name

    def paths(self) -> list[Path]:
        weights = list(dict.fromkeys([self._entry, *checkpoint_files(self._entry)]))
        return weights if self._adapter is None else [*weights, self._adapter, self._adapter.with_name(ADAPTER_CONFIG)]

    def watch(self) -> Watch:
        return self._watch

    def tensors(self, backend: Backend | None) -> Mapping[str, Named]:
        if self._saved is not None:
            return read_container(self._entry, backend, self._progress)
        if self._is_encoder:
            if self._scheme is not None or self._adapter is not None:
                raise KvfoldError("an encoder must be a float checkpoint with no adapter, or a GGUF")
            return read_checkpoint(self._entry)
        spec = parse_assistant(self.config()) or parse_spec(self.config())
        tensors = import_tensors(self._scheme, read_checkpoint(self._entry), spec)
        return tensors if self._adapter is None else merge_adapter(self._adapter, tensors, spec)

    def tower(self) -> TowerFiles | None:
        config, folder = self.config(), self._folder
        if str(config.get("model_type")) not in TOWERS or not config.get("vision_config") or self._saved is not None:
            return None
        names = other_shards(self._entry) if self._entry.suffix == ".json" else shard_set(self._entry.name)
        files = [folder.fetch_first(name) or folder.path / name for name in names]
        tensors, watch = renamed(read_files(files)), Watch(files)
        if not tensors:
            return None
        alone, joint = (folder.fetch_first(f"{name}_config.json") for name in ("preprocessor", "processor"))
        processor = Config(read_json(joint) if joint else {}).section("image_processor").fields
        processor = processor or (read_json(alone) if alone else {})
        return TowerFiles(config=config, processor=processor, tensors=tensors, is_gguf=False, watch=watch)

    def head_tensors(self, spec: HeadSpec) -> Mapping[str, Named]:
        if self._saved is not None:
            saved = read_container(self._entry, None)
            return {name: saved[name] for name in head_names(saved)}
        return import_tensors(self._scheme, read_head(self._entry), spec)

    @property
    def _is_encoder(self) -> bool:
        return str(self.config().get("model_type")) in ENCODERS

    @cached_property
    def _watch(self) -> Watch:
        return Watch(self.paths())

    @cached_property
    def _saved(self) -> str | None:
        return saved_format(Config(text_config(self.config())))

    @cached_property
    def _scheme(self) -> Scheme | None:
        return None if self._saved is not None else read_scheme(Config(text_config(self.config())))

    @cached_property
    def _entry(self) -> Path:
        return self._folder.fetch_weights(converted=self._saved is not None)

    @cached_property
    def _adapter(self) -> Path | None:
        """Ask for `_entry` first: on the hub, an adapter's config comes with the weights that it is beside."""
        if self._given is not self._folder and self._folder.has(ADAPTER_CONFIG):
            raise KvfoldError("the adapter's base model has an adapter too: merge that one with PEFT first")
        if self._saved is not None and self._given.has(ADAPTER_CONFIG):
            raise KvfoldError("an adapter cannot be merged into a converted model: use the original as its base")
        return self._given.fetch_adapter()


def _base_of(adapter: ModelFolder, progress: Progress | None) -> ModelFolder:
    config = read_adapter_config(adapter.path)
    name = config.fields.get("base_model_name_or_path")
    try:
        if not isinstance(name, str):
            raise KvfoldError("it must name the base model, unless the adapter's files are beside the weights")
        base = ModelFolder(name, None if Path(name).is_dir() else config.fields.get("revision"), progress)
        if base.only_adapts:
            raise KvfoldError("that is only an adapter too")
    except KvfoldError as error:
        raise config.error("base_model_name_or_path", *error.args) from error
    return base


def _tokenizer_files(folder: ModelFolder) -> dict[str, bytes]:
    try:
        return {name: (folder.path / name).read_bytes() for name in TOKENIZER_FILES if (folder.path / name).exists()}
    except OSError as error:
        raise KvfoldError("cannot read the tokenizer in ", File(error.filename), f": {error.strerror}") from error
