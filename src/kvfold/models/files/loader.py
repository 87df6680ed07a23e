"""From a hub name or a path to a `Model`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from kvfold.errors import KvfoldError, Option
from kvfold.formats.weight_format import WEIGHT_FORMATS, weight_format
from kvfold.kernels.backend import Backend
from kvfold.models.compute.model import Model
from kvfold.models.compute.spec import HEAD, ModelSpec
from kvfold.models.config import Config
from kvfold.models.files import ollama
from kvfold.models.files.builder import build_model, check_tensors
from kvfold.models.files.folder import FolderFiles
from kvfold.models.files.generation import ChatDefaults, chat_defaults, eos_ids, sampling_defaults
from kvfold.models.files.gguf.finding import find_gguf
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.source import ADAPTER_CONFIG, GENERATION_CONFIG, ModelFolder, Source
from kvfold.models.files.spec import parse_spec
from kvfold.models.multimodal import text_config
from kvfold.models.progress import Progress

DEFAULT_WEIGHTS = "int8"


def open_files(
    source: Source | ModelFiles, revision: str | None = None, progress: Progress | None = None
) -> ModelFiles:
    """A model's files. Those that are open already come back as they are, so that one opening can serve many calls."""
    if isinstance(source, ModelFiles):
        return source
    manifest = ollama.find(source)
    if (path := find_gguf(source if manifest is None else ollama.weights(manifest), revision, progress)) is not None:
        from kvfold.models.files.gguf.files import open_gguf  # a folder need not wait for the gguf library's import

        return open_gguf(path, None if manifest is None else ollama.modelfile(manifest), progress)
    return FolderFiles(ModelFolder(source, revision, progress), progress)


def read_spec(source: Source | ModelFiles, revision: str | None = None) -> ModelSpec:
    """The model's spec. Only its config is read, or downloaded."""
    return parse_spec(open_files(source, revision).config())


def load_model(
    source: Source | ModelFiles,
    *,
    backend: Backend,
    weights: str | None = None,
    revision: str | None = None,
    progress: Progress | None = None,
    input_rms: Mapping[str, Tensor] | None = None,
    max_context: int | None = None,
    needs_head: bool = True,
) -> Model:
    """Load a published model, quantizing it on the way, or a converted one. `input_rms` is as in `build_model`."""
    if weights is not None:
        weight_format(weights)
    files = open_files(source, revision, progress)
    config = text_config(files.config())
    spec = parse_spec(config)
    saved = spec.saved_weights
    if saved is not None and weights not in (None, saved):
        raise KvfoldError(
            f"the model was converted to {saved}, not {weights}: unset ", Option("weights"), ", or use the original"
        )
    eos, defaults = _read_generation(files, spec)
    own = files.own_weights()
    if weights is None:
        _refuse_adapted_codes(files)
    watch, tensors = files.watch(), files.tensors(backend)
    config = config if needs_head else _without_head(config, tensors)
    if saved is not None:
        named = saved if saved in WEIGHT_FORMATS else None
        model = build_model(config, tensors, backend=backend, weights=named, exact=tensors)
    else:
        weights = weights or (None if own else DEFAULT_WEIGHTS)
        model = build_model(config, tensors, backend=backend, weights=weights, input_rms=input_rms, progress=progress)
    watch.check()
    return replace(
        model,
        weights=weights or own or model.weights,
        spec=model.spec.within(max_context),
        eos_ids=eos,
        sampling_defaults=defaults,
        opening=read_chat_defaults(files).opening,
        stamps=watch.stamps if input_rms is None else (),
        watch=watch if model.tables else None,
    )


def check_model(files: ModelFiles, *, needs_head: bool = True) -> None:
    """Raise what `load_model` would with its defaults, without reading the weights themselves."""
    config = text_config(files.config())
    _read_generation(files, parse_spec(config))
    read_chat_defaults(files)
    _refuse_adapted_codes(files)
    tensors = files.tensors(None)
    check_tensors(config if needs_head else _without_head(config, tensors), tensors)


def read_chat_defaults(files: ModelFiles) -> ChatDefaults:
    return chat_defaults(Config(files.generation_config(), GENERATION_CONFIG))


def _without_head(config: Mapping[str, Any], tensors: Mapping[str, object]) -> Mapping[str, Any]:
    """A model that only embeds may be saved with no head, though its config does not tie one."""
    return config if f"{HEAD}.weight" in tensors else {**config, "tie_word_embeddings": True}


def _read_generation(files: ModelFiles, spec: ModelSpec) -> tuple[frozenset[int], dict[str, Any]]:
    """The ids that end a reply, and the defaults for sampling."""
    generation = Config(files.generation_config(), GENERATION_CONFIG)
    return eos_ids(Config(text_config(files.config())), generation, spec.vocab), sampling_defaults(generation)


def _refuse_adapted_codes(files: ModelFiles) -> None:
    if (own := files.own_weights()) is not None and any(path.name == ADAPTER_CONFIG for path in files.paths()):
        raise KvfoldError(
            f"merging an adapter into {own} weights must round them again: name a format with ", Option("weights")
        )
