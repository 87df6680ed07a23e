"""The families. Each file, named after its `model_type`, turns that family's config.json into a `ModelSpec`."""

from collections.abc import Callable, Mapping
from typing import Any

from kvfold.errors import Detail, KvfoldError, Option
from kvfold.models.compute.head_spec import HeadSpec
from kvfold.models.compute.spec import ModelSpec
from kvfold.models.config import Config
from kvfold.models.families import (
    baichuan,
    deepseek_v2,
    deepseek_v3,
    gemma3,
    gemma4,
    gemma4_assistant,
    glm4_moe_lite,
    gpt_oss,
    lfm2,
    llama,
    ministral3,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from kvfold.models.families.encoders import ENCODERS
from kvfold.models.multimodal import text_config
from kvfold.models.text.rules import TokenizerRules

FAMILIES: Mapping[str, Callable[[Config], ModelSpec]] = {
    "baichuan": baichuan.read,
    "deepseek_v2": deepseek_v2.read,
    "deepseek_v3": deepseek_v3.read,
    "gemma3_text": gemma3.read,
    "gemma4_text": gemma4.read,
    "gemma4_unified_text": gemma4.read_unified,
    "glm4_moe_lite": glm4_moe_lite.read,
    "gpt_oss": gpt_oss.read,
    "lfm2": lfm2.read,
    "llama": llama.read,
    "ministral": mistral.read,
    "ministral3": ministral3.read,
    "mistral": mistral.read,
    "phi3": phi3.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_5_moe_text": qwen3_5_moe.read,
    "qwen3_5_text": qwen3_5.read,
    "qwen3_moe": qwen3_moe.read,
    "smollm3": smollm3.read,
}
_TOKENIZERS = {"baichuan": baichuan.TOKENIZER, "gemma4_text": gemma4.TOKENIZER, "gemma4_unified_text": gemma4.TOKENIZER}


def tokenizer_rules(fields: Mapping[str, Any]) -> TokenizerRules:
    return _TOKENIZERS.get(str(text_config(fields).get("model_type")), TokenizerRules())


def parse_assistant(fields: Mapping[str, Any]) -> HeadSpec | None:
    """The spec of a draft head that has a config.json of its own, or None for any other config."""
    return gemma4_assistant.read(Config(fields)) if str(fields.get("model_type")) in gemma4_assistant.TYPES else None


def family_of(config: Config) -> Callable[[Config], ModelSpec]:
    """What reads this config of a text model."""
    family = config.fields.get("model_type")
    if family is None:
        raise config.lacks("model_type", Detail(f", which must be one of {', '.join(FAMILIES)}"))
    if str(family) in gemma4_assistant.TYPES:
        raise KvfoldError(
            "this is an assistant, which only drafts for a Gemma 4 model: give it as ", Option("draft_model")
        )
    if str(family) in ENCODERS:
        raise KvfoldError(f"this is an encoder ({family}), which cannot write text: use kvfold.Encoder, or serve it")
    if not isinstance(family, str) or family not in FAMILIES:
        raise KvfoldError(
            f"kvfold's decoder does not run model_type {family!r}",
            Detail(f", only {', '.join(FAMILIES)}"),
            Detail("; load any other model with transformers and pass it to kvfold.optimize"),
        )
    return FAMILIES[family]
