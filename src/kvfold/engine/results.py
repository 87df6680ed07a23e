"""What generation returns. Nothing here imports PyTorch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from kvfold.chat.events import ReplyEvent

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's natural log-probability under the model, before temperature, penalties and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the most likely tokens at this position, the likeliest first


@dataclass(frozen=True)
class Timings:
    """The stages of a request, in seconds."""

    queued: float  # until it was first scheduled
    prefill: float  # from then until its first token, the loading of cached pages included
    decode: float  # from its first token until its last


@dataclass(frozen=True)
class Completion:
    """A whole reply."""

    text: str  # without special tokens or the stop string; empty for a model with no tokenizer
    token_ids: list[int]  # the new tokens, including the one that ended the reply
    finish_reason: FinishReason  # "stop" for an end-of-sequence token or a stop string
    prompt_tokens: int
    cached_tokens: int  # of the prompt's tokens, those that came from memory or disk
    logprobs: list[TokenLogprob] | None  # one for each of `token_ids`, if asked for
    prompt_logprobs: list[TokenLogprob | None] | None  # one for each prompt token, if asked for; the first is None
    timings: Timings
    content: str = ""  # the answer: `text` without a chat's thoughts and calls
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # the whole ones, as a message holds them
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of `drafted_tokens`


@dataclass(frozen=True)
class Chunk:
    """What one step added to a reply. Text that may be part of a character or of a stop string comes later."""

    text: str
    token_ids: list[int]  # more than one when drafted tokens were accepted
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None  # on the first chunk
    completion: Completion | None = None  # on the last chunk
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # those that this step completed
    _events: list[ReplyEvent] = field(default_factory=list, repr=False)  # what the last three are made from

    @property
    def finish_reason(self) -> FinishReason | None:
        return None if self.completion is None else self.completion.finish_reason


@dataclass(frozen=True)
class Stats:
    """An engine's memory and load now, and its counts since it started."""

    weight_bytes: int  # a draft model's included
    kv_bytes: int  # pages in use or cached, with their scales, and open pages
    kv_active_bytes: int  # the part of `kv_bytes` that running requests hold
    kv_memory: int  # the cap on `kv_bytes`
    running: int
    waiting: int
    steps: int
    prompt_tokens: int
    cached_tokens: int  # of `prompt_tokens`, those that were reused
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int  # of `drafted_tokens`
    preemptions: int
