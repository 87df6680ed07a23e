"""The files of a model that is a GGUF, or a split set of them."""

import warnings
from collections import Counter
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gguf import LlamaFileType

from kvfold.errors import Detail, File, KvfoldError
from kvfold.formats.weight_format import matrix_bytes
from kvfold.kernels.backend import Backend
from kvfold.models.compute.head_spec import HeadSpec
from kvfold.models.compute.matrix import Named, Parts, Unpacked, naming
from kvfold.models.compute.pooling import Pooling
from kvfold.models.config import Config
from kvfold.models.families import parse_assistant, tokenizer_rules
from kvfold.models.files.generation import MODELFILE
from kvfold.models.files.gguf.architectures import ARCHITECTURES, Architecture
from kvfold.models.files.gguf.blocks import FLOATS, WIDE, WIDENED
from kvfold.models.files.gguf.encoders import ENCODER_NAMES, encoder_config, encoder_tensors
from kvfold.models.files.gguf.head import head_tensors, model_tensors
from kvfold.models.files.gguf.header import Contents, read_set
from kvfold.models.files.gguf.keys import Fields, Keys, common_fields
from kvfold.models.files.gguf.names import parts_of
from kvfold.models.files.gguf.ollama_layout import as_llama_cpp
from kvfold.models.files.gguf.projector import find_tower
from kvfold.models.files.gguf.tensors import checkpoint_tensors
from kvfold.models.files.interface import ModelFiles
from kvfold.models.files.modelfile import Modelfile
from kvfold.models.files.spec import parse_spec
from kvfold.models.files.tower_names import TowerFiles
from kvfold.models.progress import Progress
from kvfold.models.storage.mapped import Watch
from kvfold.models.text.gguf import stop_ids, tokenizer_files
from kvfold.models.text.gguf_encoders import encoder_tokenizer_files

_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_NOT_APPLIED = ("general.sampling.mirostat", "general.sampling.xtc_probability")
_POOLING = {0: None, 1: "mean", 2: "cls", 3: "lasttoken", 4: None}  # the last is for a reranker
_LABELS = {int(kind): kind.name.removeprefix("MOSTLY_") for kind in LlamaFileType if "Q" in kind.name}


def open_gguf(path: Path, modelfile: Modelfile | None = None, progress: Progress | None = None) -> ModelFiles:
    """The header is read once, here."""
    watch, contents = Watch(filter(Path.is_file, map(path.with_name, parts_of(path.name)))), read_set(path)
    with naming(File(path)):
        kind = _EncoderFiles if str(contents.metadata.get("general.architecture")) in ENCODER_NAMES else _DecoderFiles
        files = kind(File(path), as_llama_cpp(contents), watch, modelfile)
    files.progress = progress
    return files


class _Files:
    progress: Progress | None = None  # of the download of a tower

    def __init__(self, name: File, contents: Contents, watch: Watch, modelfile: Modelfile | None) -> None:
        self._name, self._contents, self._watch, self._modelfile = name, contents, watch, modelfile
        self._metadata, self._kind = contents.metadata, str(contents.metadata.get("general.architecture"))

    def pooling(self) -> Pooling | None:
        """A GGUF does not say whether its vectors are normalized. llama.cpp's are."""
        with naming(self._name):
            kind = Config(self._metadata, None, "its metadata").choice(f"{self._kind}.pooling_type", *_POOLING)
        return None if (mode := _POOLING[kind]) is None else Pooling(modes=(mode,), normalizes=True)

    def own_weights(self) -> str | None:
        """The name of the mix that the file states, or else the type that most of its bytes are in."""
        sizes: Counter[str] = Counter()
        for tensor in self._contents.tensors.values():
            if tensor.type not in FLOATS:
                sizes[tensor.type.name] += tensor.rows.nbytes
        if not sizes:
            return None
        stated = self._metadata.get("general.file_type")
        return _LABELS[stated] if type(stated) is int and stated in _LABELS else sizes.most_common(1)[0][0]

    def paths(self) -> list[Path]:
        return self._contents.paths

    def tower(self) -> TowerFiles | None:
        projector = self._modelfile.projector if self._modelfile else None
        return find_tower(self.paths()[0], self._metadata, projector, self.progress)

    def watch(self) -> Watch:
        return self._watch


class _EncoderFiles(_Files):
    def __init__(self, name: File, contents: Contents, watch: Watch, modelfile: Modelfile | None) -> None:
        super().__init__(name, contents, watch, modelfile)
        self._config = encoder_config(contents, self._kind)

    def config(self) -> Mapping[str, Any]:
        return self._config

    def generation_config(self) -> Mapping[str, Any]:
        return {} if self._modelfile is None else {MODELFILE: self._modelfile.defaults}

    def tokenizer_files(self) -> Mapping[str, bytes]:
        with naming(self._name):
            return encoder_tokenizer_files(self._metadata)

    def tensors(self, backend: Backend | None) -> Mapping[str, Unpacked]:
        with naming(self._name):
            return encoder_tensors(self._contents.tensors, self._kind)

    def head_tensors(self, spec: HeadSpec) -> Mapping[str, Named]:
        return {}


class _DecoderFiles(_Files):
    def __init__(self, name: File, contents: Contents, watch: Watch, modelfile: Modelfile | None) -> None:
        super().__init__(name, contents, watch, modelfile)
        self._architecture, self._config = _read_config(contents)
        self._spec = parse_assistant(self._config) or parse_spec(self._config)

    def config(self) -> Mapping[str, Any]:
        return self._config

    def generation_config(self) -> Mapping[str, Any]:
        for key in _NOT_APPLIED:
            if self._metadata.get(key):
                warnings.warn(f"{self._name} sets {key}: kvfold generates without it", stacklevel=2)
        stated = {field: self._metadata.get(f"general.sampling.{key}") for field, key in _SAMPLING.items()}
        with naming(self._name):
            fields = {
                **stated,
                "do_sample": any(value is not None for value in stated.values()),
                "repetition_penalty": self._metadata.get("general.sampling.penalty_repeat"),
                "suppress_tokens": self._metadata.get("tokenizer.ggml.suppress_tokens"),
                "eos_token_id": self._stop_ids,
                MODELFILE: self._modelfile and self._modelfile.defaults,
            }
        return {field: value for field, value in fields.items() if value is not None}

    def tokenizer_files(self) -> Mapping[str, bytes]:
        with naming(self._name):
            choose = partial(self._modelfile.chat_template, self._config) if self._modelfile else None
            return tokenizer_files(self._metadata, tokenizer_rules(self._config).prefix_space, choose)

    def tensors(self, backend: Backend | None) -> Mapping[str, Unpacked | Parts]:
        return self._tensors

    def head_tensors(self, spec: HeadSpec) -> Mapping[str, Named]:
        with naming(self._name):
            return head_tensors(self._contents.tensors, self._architecture, self._config, spec)

    @cached_property
    def _stop_ids(self) -> list[int]:
        return stop_ids(self._metadata)

    @cached_property
    def _tensors(self) -> dict[str, Unpacked | Parts]:
        with naming(self._name):
            own = model_tensors(self._contents.tensors, self._config)
            tensors = checkpoint_tensors(own, self._architecture, self._config, self._spec)
        if rare := [tensor for tensor in self._contents.tensors.values() if tensor.type in WIDENED]:
            kinds = ", ".join(sorted({tensor.type.name for tensor in rare}))
            before = sum(tensor.rows.nbytes for tensor in rare)
            after = sum(matrix_bytes(WIDE, len(tensor.rows), tensor.shape[-1]) for tensor in rare)
            warnings.warn(
                f"no kernel reads {kinds}, so {len(rare)} tensors are widened to {WIDE.name}: they take "
                f"{after / 1e6:,.0f} MB, {after / before:.1f} times their size in the file, and each weight is rounded "
                "again, by up to 1/30 of the largest in its group",
                stacklevel=2,
            )
        return tensors


def _read_config(contents: Contents) -> tuple[Architecture, Fields]:
    metadata = Config(contents.metadata, None, "its metadata")
    name, kind = metadata.fields.get("general.architecture"), metadata.fields.get("general.type", "model")
    if name == "clip" or kind in ("mmproj", "projector"):
        raise KvfoldError("it is a projector, which reads images or sound for a model: give that model's own file")
    if kind != "model":
        raise metadata.error("general.type", "it is not a model")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise metadata.error(
            "general.architecture",
            "kvfold does not read that",
            Detail(f", only {', '.join([*ARCHITECTURES, *ENCODER_NAMES])}"),
        )
    if rotated := [key for key in metadata.fields if ".hadamard." in key]:
        raise metadata.error(rotated[0], "kvfold does not read weights that were rotated")
    keys = Keys(contents, name)
    common = common_fields(keys)
    config = common | ARCHITECTURES[name].config(keys, common)
    keys.refuse_unread()
    return ARCHITECTURES[name], config
