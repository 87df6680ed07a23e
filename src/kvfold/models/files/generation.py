"""What a model's publisher says about generating with it."""

import warnings
from dataclasses import dataclass
from typing import Any

from kvfold import ollama_options
from kvfold.models.config import Config

MODELFILE = "modelfile"  # a section of kvfold's own, so that a converted model keeps what its Modelfile said

# Fields that would change the text under transformers, each with the value at which it does nothing.
_NOT_APPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "typical_p": 1,
}


@dataclass(frozen=True)
class ChatDefaults:
    opening: tuple[dict[str, str], ...]  # a system message, and then example turns
    context: int | None


def chat_defaults(generation: Config) -> ChatDefaults:
    modelfile = generation.section(MODELFILE)
    system, messages = modelfile.fields.get("system"), modelfile.fields.get("messages") or []
    if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise modelfile.error("messages", "each must have a role and a text")
    opening = [{"role": "system", "content": system}, *messages] if system else messages
    turns = tuple({"role": str(each["role"]), "content": str(each.get("content", ""))} for each in opening)
    return ChatDefaults(turns, ollama_options.context_length(modelfile.section("parameters").fields))


def eos_ids(config: Config, generation: Config, vocab: int) -> frozenset[int]:
    ids = config.indices("eos_token_id") + generation.indices("eos_token_id")
    return frozenset(token for token in ids if 0 <= token < vocab)


def sampling_defaults(generation: Config) -> dict[str, Any]:
    """`LLM.generate`'s options, and `suppress_tokens`. Without `do_sample` the temperature is 0, as in transformers."""
    for name, neutral in _NOT_APPLIED.items():
        if generation.has(name) and generation.fields[name] != neutral:
            warnings.warn(str(generation.error(name, "kvfold generates without it")), stacklevel=2)
    sampled = generation.flag("do_sample")
    temperature = generation.number("temperature", 1.0, may_be_zero=True) if sampled else 0.0
    defaults: dict[str, Any] = {"temperature": temperature}
    for name in ("top_p", "min_p"):
        if generation.has(name):
            defaults[name] = generation.number(name, may_be_zero=True)
            if defaults[name] > 1:
                raise generation.error(name, "it must be from 0 to 1")
    if generation.has("repetition_penalty"):
        defaults["repetition_penalty"] = generation.number("repetition_penalty")
    if generation.has("top_k") and (top_k := generation.size("top_k", least=-1)) > 0:
        defaults["top_k"] = top_k
    if generation.has("max_new_tokens"):
        defaults["max_tokens"] = generation.size("max_new_tokens")
    if suppressed := generation.indices("suppress_tokens"):
        defaults["suppress_tokens"] = suppressed
    if not generation.has(MODELFILE):
        return defaults
    stated = dict(generation.section(MODELFILE).section("parameters").fields)
    if stated.pop("typical_p", 1) != 1:
        warnings.warn("the model's Modelfile sets typical_p: kvfold generates without it", stacklevel=2)
    return defaults | ollama_options.generate_options(ollama_options.DEFAULTS | stated)
