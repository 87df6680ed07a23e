"""A request's options, and their checks. Nothing here imports PyTorch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self, TypedDict

from kvfold.errors import KvfoldError, Option

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096


class GenerateOptions(TypedDict, total=False):
    """The keywords of `LLM.generate` and `stream`. None leaves an option unset."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    cache_salt: str | None


class ChatOptions(GenerateOptions, total=False):
    """The keywords of `LLM.chat`."""

    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    think: bool | str | None
    thinking_budget: int | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """`GenerateOptions`, checked and with every default filled in."""

    max_tokens: int | None = None  # None goes on until the context is full; 0 only scores the prompt
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the reply, as in transformers
    presence_penalty: float = 0.0  # this and the next on tokens of the reply, as in OpenAI's API
    frequency_penalty: float = 0.0
    penalty_window: int | None = None  # as in Ollama, all three then apply to just that many of the latest tokens
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one
    prompt_logprobs: int | None = None
    cache_salt: str = ""  # only requests with the same salt share pages

    @classmethod
    def resolve(cls, given: Mapping[str, Any], defaults: Mapping[str, Any], vocab: int) -> Self:
        """Options from those that a caller set, and for the rest from the model's `defaults`."""
        names = [option.name for option in fields(cls)]
        for name in given:
            if name not in names:
                raise KvfoldError(f"unknown option {name!r}: choose from {', '.join(GenerateOptions.__annotations__)}")
        chosen = {name: value for source in (defaults, given) for name, value in source.items() if value is not None}
        checked = {name: _check(name, value, vocab) for name, value in chosen.items() if name in names}
        if banned := {token: -math.inf for token in defaults.get("suppress_tokens", ()) if 0 <= token < vocab}:
            checked["logit_bias"] = banned | checked.get("logit_bias", {})
        return cls(**checked)


def whole_number(name: str, value: object, low: float, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise KvfoldError(Option(name), f" must be a whole number{_span(low, high)}, not {value!r}")
    return int(value)


def token_list(ids: Sequence[object], vocab: int) -> list[int]:
    """A checked copy of a prompt's ids."""
    if not len(ids):
        raise KvfoldError("the prompt is empty")
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, Integral):
            raise KvfoldError(f"token ids must be whole numbers, and the prompt holds a {kind.__name__}")
    tokens: list[int] = list(map(int, ids))  # type: ignore[arg-type]
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab:
            raise KvfoldError(f"token id {token} is out of range: the model's vocabulary has {vocab} tokens")
    return tokens


def _number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise KvfoldError(Option(name), f" must be a number{_span(low, high)}, not {value!r}")
    return float(value)


def _span(low: float, high: float) -> str:
    if high == math.inf:
        return "" if low == -math.inf else f" of at least {low:,}"
    return f" from {low:,} to {high:,}"


def _check(name: str, value: Any, vocab: int) -> Any:
    # The bounds of a million keep every sum and product of these numbers finite in float32.
    match name:
        case "max_tokens" | "penalty_window":
            return whole_number(name, value, 0)
        case "top_k":
            return max(0, whole_number(name, value, -1))  # other runtimes write -1 for "all"
        case "seed":
            return whole_number(name, value, -math.inf)
        case "logprobs" | "prompt_logprobs":
            if isinstance(value, bool):
                return 0 if value else None
            return whole_number(name, value, 0, vocab)
        case "temperature":
            return _number(name, value, 0, 10**6)
        case "top_p" | "min_p":
            return _number(name, value, 0, 1)
        case "repetition_penalty":
            return _number(name, value, 1e-6, 10**6)
        case "presence_penalty" | "frequency_penalty":
            return _number(name, value, -(10**6), 10**6)
        case "logit_bias":
            return _logit_bias(value, vocab)
        case "stop":
            return _stop_strings(value)
    kind = bool if name == "ignore_eos" else str
    if not isinstance(value, kind):
        raise KvfoldError(Option(name), f" must be a {kind.__name__}, not {value!r}")
    return value


def _logit_bias(value: object, vocab: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise KvfoldError(Option("logit_bias"), f" must map token ids to numbers, not be a {type(value).__name__}")
    return {
        whole_number("a token id in logit_bias", token, 0, vocab - 1): (
            -math.inf if bias == -math.inf else _number(f"logit_bias[{token}]", bias, -1e30, 1e30)
        )
        for token, bias in value.items()
    }


def _stop_strings(value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
        raise KvfoldError(Option("stop"), " must be a string or a list of strings, none of them empty")
    if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise KvfoldError(
            Option("stop"), f" takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH:,} characters each"
        )
    return tuple(stops)
