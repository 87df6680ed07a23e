"""Ollama's options, which a Modelfile's PARAMETER lines and its API's requests share, in kvfold's terms."""

from collections.abc import Mapping
from typing import Any

from kvfold.errors import KvfoldError

# What Ollama does with a model whose Modelfile says nothing.
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64}
_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
}
_WHOLE = ("top_k", "seed", "num_predict", "repeat_last_n", "num_ctx")
_UNLIMITED = 2**31 - 1


def generate_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """`GenerateOptions`, which the engine checks. Ollama's other options only say how to run a model."""
    if options.get("typical_p") not in (None, 1):
        raise KvfoldError("typical_p is not supported")
    translated = {ours: _value(theirs, options) for theirs, ours in _NAMES.items() if options.get(theirs) is not None}
    for name in ("max_tokens", "penalty_window"):
        if type(translated.get(name)) is int and translated[name] < (name == "max_tokens"):
            translated[name] = _UNLIMITED
    if isinstance(translated.get("stop"), list):
        translated["stop"] = [stop for stop in translated["stop"] if stop != ""]
    if translated.get("repetition_penalty") == 0:
        translated["repetition_penalty"] = 1
    return {name: value for name, value in translated.items() if (name, value) != ("seed", -1)}


def context_length(options: Mapping[str, Any]) -> int | None:
    if (length := _value("num_ctx", options)) is not None and type(length) is not int:
        raise KvfoldError(f"num_ctx must be a whole number, not {length!r:.40}")
    return length if length and length > 0 else None


def _value(name: str, options: Mapping[str, Any]) -> Any:
    """To Go's JSON, 128.0 is 128."""
    value = options.get(name)
    return int(value) if name in _WHOLE and isinstance(value, float) and value.is_integer() else value
