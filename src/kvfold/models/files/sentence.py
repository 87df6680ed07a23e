"""A folder's sentence-transformers files, which say how a model's hidden states become a vector."""

import re
from typing import Any

import torch

from kvfold.errors import File, KvfoldError
from kvfold.formats.weights import finite
from kvfold.models.compute.pooling import POOLS, Dense, Pooling
from kvfold.models.config import Config, read_json, read_list
from kvfold.models.files.checkpoint import read_checkpoint
from kvfold.models.files.source import CONFIG, ModelFolder

_MODULES, _TEXT, _PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# The older way to choose modes, in the order in which their results are joined.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity")


def read_pooling(folder: ModelFolder) -> Pooling | None:
    """None for a model that has no module that pools."""
    if not folder.fetch_first(_MODULES):
        return None
    modules = [Config(each, _MODULES) for each in read_list(folder.path / _MODULES)]
    kinds = [str(module.fields.get("type")).rpartition(".")[2] for module in modules]
    if "Pooling" not in kinds:
        return None
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds)) or modules[0].fields.get("path"):
        listed = f"{', '.join(kinds):.200}"
        raise KvfoldError(
            File(_MODULES), f" lists {listed}: kvfold runs only Transformer, Pooling, Dense and Normalize"
        )
    pooling = _module_config(folder, modules[1])
    text, prompts = (
        Config(read_json(path) if (path := folder.fetch_first(name)) else {}, name) for name in (_TEXT, _PROMPTS)
    )
    named = {name: prompt for name, prompt in prompts.section("prompts").fields.items() if isinstance(prompt, str)}
    return Pooling(
        modes=_modes(pooling),
        pools_prompt=pooling.flag("include_prompt", True),
        dense=tuple(_dense(folder, module) for module, kind in zip(modules, kinds, strict=True) if kind == "Dense"),
        normalizes=kinds[-1] == "Normalize",
        prompts=named,
        default_prompt=named.get(prompts.choice("default_prompt_name", None, *named), ""),
        max_length=text.optional_size("max_seq_length"),
        lower_case=text.flag("do_lower_case"),
    )


def _module_config(folder: ModelFolder, module: Config) -> Config:
    if not isinstance(path := module.fields.get("path"), str) or not re.fullmatch(r"\w[\w.-]{0,99}", path):
        raise module.error("path", "it must name a folder beside it")
    folder.fetch_first(name := f"{path}/{CONFIG}")
    return Config(read_json(folder.path / name), name)


def _modes(config: Config) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _FLAGS.items() if config.flag(f"pooling_mode_{flag}")]
    stated: Any = config.fields.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, stated if isinstance(stated, list) else [stated]))
    if unknown := set(modes) - set(POOLS):
        raise KvfoldError(File(config.origin), f" pools by {min(unknown):.40}, and kvfold only by {', '.join(POOLS)}")
    return modes


def _dense(folder: ModelFolder, module: Config) -> Dense:
    config = _module_config(folder, module)
    config.choice("use_residual", False)
    names = [f"{module.fields['path']}/{name}" for name in _WEIGHTS]
    tensors = read_checkpoint(folder.fetch_first(*names) or folder.path / names[0])
    shape = config.size("out_features"), config.size("in_features")
    matrix, bias = tensors.get("linear.weight"), tensors.get("linear.bias")
    if matrix is not None and not config.flag("bias", True):
        bias = torch.zeros(matrix.shape[:1])
    if matrix is None or bias is None or matrix.shape != shape or bias.shape != shape[:1]:
        raise KvfoldError(File(names[0]), f" lacks the weights of shape {list(shape)} that its {CONFIG} calls for")
    matrix, bias = (finite(each.to(torch.float32, copy=True)) for each in (matrix, bias))
    return Dense(matrix.numpy(), bias.numpy(), config.choice("activation_function", *_ACTIVATIONS) == _ACTIVATIONS[0])
