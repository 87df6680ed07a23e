"""The text model inside a checkpoint that also reads images or sound: its config, and its tensors."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from kvfold.models.config import Config

# For each outer model_type, that of the text model if its own config doesn't say.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
_QUANTIZATION = ("quantization_config", "quantization", "bigdl_transformers_low_bit")
_TEXT_MODEL = re.compile(r"model\.(language|text)_model\.|language_model\.model\.")
_HEAD = re.compile(r"(?:model\.(?:language_model\.)?)?(mtp\..+)")


def text_config(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of the text model alone, with what the outer one says about it. Any other is returned as it is."""
    outer, wrapper = Config(fields), fields.get("model_type")
    if not isinstance(wrapper, str) or wrapper not in WRAPPERS:
        return fields
    if not outer.has("text_config"):  # some exporters flatten it
        return {**fields, "model_type": WRAPPERS[wrapper]}
    inner = outer.section("text_config")
    text = {"model_type": WRAPPERS[wrapper], **inner.fields}
    text |= {name: fields[name] for name in _QUANTIZATION if outer.has(name)}
    if outer.flag("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    if outer.has("eos_token_id"):
        text["eos_token_id"] = list(dict.fromkeys(inner.indices("eos_token_id") + outer.indices("eos_token_id")))
    return text


def head_names(names: Iterable[str]) -> dict[str, str]:
    """Of a checkpoint's tensors, those of a head for multi-token prediction, each with its name from `mtp.` on."""
    return {name: found[1] for name in names if (found := _HEAD.fullmatch(name))}


def text_names(names: Iterable[str]) -> dict[str, str]:
    """Of a checkpoint's tensors, those of the text model, each with the name that it would have there alone."""
    names = list(names)
    inside = {name: "model." + name[found.end() :] for name in names if (found := _TEXT_MODEL.match(name))}
    if not inside:
        return {name: name for name in names}
    bare = {name: name.removeprefix("language_model.") for name in names}
    return inside | {name: short for name, short in bare.items() if short.startswith("lm_head.")}
