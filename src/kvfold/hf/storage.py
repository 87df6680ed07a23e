"""`save_low_bit` and `load_low_bit`, in the converted format that `kvfold convert` writes and `LLM` opens."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig, PreTrainedModel

from kvfold.errors import File, KvfoldError
from kvfold.hf.baichuan import register_models
from kvfold.hf.dropin import attach, make_runtime, runtime_of, unwrap
from kvfold.hf.runtime import backend_for
from kvfold.hf.weights import as_stored, install
from kvfold.kernels.backend import Backend
from kvfold.models import Matrix, open_converted, save_converted
from kvfold.models.compute.matrix import Named, Parts
from kvfold.models.config import read_json
from kvfold.models.files.converted import check_destination, has_own_tokenizer
from kvfold.models.files.source import GENERATION_CONFIG, TOKENIZER_FILES, ModelFolder, Source


def save_low_bit(model: nn.Module, path: Source) -> None:
    """Save a model whose weights `optimize` converted, with the original's tokenizer unless `path` has its own."""
    inner = unwrap(model)
    runtime = runtime_of(inner)
    if runtime is None or runtime.weights is None:
        raise KvfoldError("the model has no low-bit weights: call kvfold.optimize(model, weights=...) first")
    if any(hasattr(module, "base_layer") for module in inner.modules()):
        raise KvfoldError("the model has adapters: save them with PEFT's save_pretrained, and unload them first")
    config = json.loads(inner.config.to_json_string(use_diff=False)) | {"architectures": [type(inner).__name__]}
    config.pop("_name_or_path", None)
    files = {} if has_own_tokenizer(check_destination(path)) else _tokenizer_files(inner)
    if inner.can_generate():
        files[GENERATION_CONFIG] = inner.generation_config.to_json_string().encode()
    tensors = {name: as_stored(tensor) for name, tensor in inner.state_dict(keep_vars=True).items()}
    save_converted(path, tensors, config=config, weights=runtime.weights, backend=runtime.backend, files=files)


def load_low_bit(
    path: Source, *, kv: str | None = "int8", device: str | torch.device = "auto", revision: str | None = None
) -> PreTrainedModel:
    """The optimized transformers model in a converted folder or hub repository. No float weights are ever held."""
    backend = backend_for(device)
    fields, weights, tensors = open_converted(path, backend=backend, revision=revision)
    model = _skeleton(fields, _activation_dtype(tensors), backend.device)
    runtime = make_runtime(model, backend, weights, kv)
    _fill(model, tensors, backend)
    attach(model, runtime)
    generation = read_json(ModelFolder(path, revision).path / GENERATION_CONFIG, optional=True)
    if generation and model.can_generate():
        model.generation_config = GenerationConfig.from_dict(generation)
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    model.eval()
    return model


def _tokenizer_files(model: PreTrainedModel) -> dict[str, bytes]:
    """Those that are on this machine already. Saving never uses the network."""
    source = model.name_or_path or ""
    folder = Path(source).expanduser()
    if source and not folder.is_dir():
        try:
            cached = try_to_load_from_cache(source, "config.json", revision=getattr(model.config, "_commit_hash", None))
        except ValueError:  # not a hub name either, so a folder that has gone
            cached = None
        folder = Path(cached).parent if isinstance(cached, str) else folder
    return {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if source and (folder / name).is_file()}


def _activation_dtype(tensors: Mapping[str, Named]) -> torch.dtype:
    """That of the gains and biases. Some families hold a few of them wider than the rest."""
    vectors = (item for item in tensors.values() if isinstance(item, Tensor) and item.dim() == 1)
    return min((v.dtype for v in vectors if v.is_floating_point()), key=lambda d: d.itemsize, default=torch.float32)


def _skeleton(fields: dict[str, Any], dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """The model, with its computed buffers but with parameters that take no memory."""
    family = fields.get("model_type")
    if family == "baichuan":
        register_models()
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        raise KvfoldError(f"transformers {transformers.__version__} has no model_type {family!r}")
    try:
        config = CONFIG_MAPPING[family].from_dict(fields)
        # A config can name a repository of kernels in these, which transformers would fetch and run.
        config._attn_implementation = config._experts_implementation = None
        named = getattr(transformers, (config.architectures or [""])[0], None)
        kind = (
            named if getattr(named, "config_class", None) is type(config) else MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        )
        with torch.device("meta"):
            model: PreTrainedModel = kind._from_config(config, dtype=dtype)  # type: ignore[union-attr]
    except Exception as error:  # each family checks its config in its own way
        raise KvfoldError("transformers cannot build a model from this ", File("config.json"), f": {error}") from error
    for name, buffer in model.named_buffers(remove_duplicate=False):
        _assign(model, name, torch.zeros_like(buffer, device=device))
    model.initialize_weights()  # RoPE's frequencies and the like, which no checkpoint holds
    return model


def _fill(model: PreTrainedModel, tensors: dict[str, Named], backend: Backend) -> None:
    slots = model.state_dict(keep_vars=True)
    if unknown := sorted(tensors.keys() - slots.keys()):
        raise KvfoldError(f"the converted model holds {unknown[0]}, for which {type(model).__name__} has no place")
    shared = {id(slots[name]): item for name, item in tensors.items()}  # a tied head may have been left out
    matrices, plain = {}, {}
    for name, slot in slots.items():
        item = tensors.get(name, shared.get(id(slot)))
        if item is None:
            raise KvfoldError(f"the converted model lacks {name}")
        if isinstance(item, Parts):
            raise KvfoldError(f"the converted model holds {name} in parts, as a GGUF does: load it with kvfold.LLM")
        if isinstance(item, Matrix):
            matrices[name] = item
            continue
        if not isinstance(item, Tensor):
            item = item.dequantize().to(slot.dtype)
        if item.shape != slot.shape:
            raise KvfoldError(f"{name} has shape {list(item.shape)}, but the config calls for {list(slot.shape)}")
        if item not in plain:
            # Gemma 4's table can outweigh the rest of the model, and its rows are widened as they are used.
            is_table = name.endswith(".embed_tokens_per_layer.weight")
            dtype = item.dtype if is_table else torch.promote_types(item.dtype, slot.dtype)
            loaded = item.to(backend.device, dtype, copy=True)  # the file may be overwritten while the model is in use
            plain[item] = nn.Parameter(loaded, slot.requires_grad) if isinstance(slot, nn.Parameter) else loaded
        _assign(model, name, plain[item])
    install(model, matrices, backend)


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)
