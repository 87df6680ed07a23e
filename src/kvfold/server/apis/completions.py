"""OpenAI's completions: texts or token ids to continue."""

import codecs
from collections import defaultdict
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvfold.chat.events import Item, added_text, whole_text
from kvfold.chat.request import Json
from kvfold.server import limits
from kvfold.server.apis.choices import ChoicesAnswer, ChoicesRequest, token_text
from kvfold.server.errors import ApiError
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, Delta, Infill, Job, ScoredToken


def _prompts(prompt: Any) -> Any:
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    for one in prompts:
        if not isinstance(one, str) and not (isinstance(one, list) and set(map(type, one)) <= {int}):
            raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


class CompletionRequest(ChoicesRequest):
    prompt: Annotated[list[Any], Field(max_length=limits.MAX_CHOICES), BeforeValidator(_prompts)]  # texts or id lists
    max_tokens: int | None = Field(16, ge=0)
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)
    best_of: int | None = None

    def job(self, server: ServerOptions) -> Job:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported", param="best_of", code="unsupported_parameter")
        if (choices := self.n * len(self.prompt)) > limits.MAX_CHOICES:
            raise ApiError(f"prompts times n is {choices}; the limit is {limits.MAX_CHOICES}", param="n")
        scores = {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}
        if self.suffix and (self.echo or not all(isinstance(prompt, str) for prompt in self.prompt)):
            raise ApiError("a suffix needs a prompt that is text, and no echo", param="suffix")
        prompts = [Infill(prompt, self.suffix) for prompt in self.prompt] if self.suffix else self.prompt
        return Job(prompts, self._sampling() | scores, self.stream, self.n, echo=self.echo)

    def answer(self, accepted: Accepted) -> "CompletionAnswer":
        return CompletionAnswer(self, accepted)


class CompletionAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, accepted: Accepted) -> None:
        super().__init__(request, accepted, scored=request.logprobs is not None)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _new_text(self, delta: Delta) -> Json:
        return {"text": delta.echo + added_text(delta.events, "content")}

    def _whole_text(self, echo: str, items: list[Item]) -> Json:
        return {"text": echo + whole_text(items, "content")}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [token_text(scored.token) for scored in delta.logprobs],
            "token_logprobs": [scored.logprob for scored in delta.logprobs],
            "top_logprobs": [_top_by_text(scored) for scored in delta.logprobs],
            "text_offset": [self._offsets[delta.index].advance(scored.shown) for scored in delta.logprobs],
        }


class _Offsets:
    """Where each token starts, in characters. Tokens that share a character share its offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def advance(self, token: bytes) -> int:
        start = self._length
        self._length += len(self._decoder.decode(token))
        return start


def _top_by_text(scored: ScoredToken) -> dict[str, float] | None:
    """The likeliest tokens and, as in OpenAI's API, the chosen one."""
    if scored.logprob is None:
        return None
    top: dict[str, float] = {}
    for token, logprob in (*scored.top, (scored.token, scored.logprob)):
        top.setdefault(token_text(token), logprob)
    return top
