"""The slow work that comes before a request is queued: templates, tokens and grammars. It runs off the event loop."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvfold.engine import LLM
from kvfold.errors import ContextLengthError
from kvfold.models import Tokenizer
from kvfold.server.chat import ChatRenderer
from kvfold.server.errors import ApiError
from kvfold.server.grammar import Constraint, GrammarCompiler, reply_grammar
from kvfold.server.reply import CallPlaces, ReplyParser
from kvfold.server.schemas import ChatRequest, CompletionRequest
from kvfold.server.service import AnyRequest

_SAME_NAME = {"temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos", "cache_salt"}
_PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
_QUICK_CHARACTERS = 1 << 20
_SLICE = 1 << 16
_TOKENS_A_CUT = 64  # more than cutting a text in two can add


@dataclass(frozen=True)
class Choice:
    """One sequence to generate."""

    prompt: list[int]
    sample: int  # which of its prompt's `n`
    options: dict[str, Any]
    constraint: Constraint | None = None
    parser: ReplyParser | None = None
    echo: str | None = None


class Preparer:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._compiler_lock = threading.Lock()

    def choices(self, request: AnyRequest) -> list[Choice]:
        options = request.model_dump(include=_SAME_NAME | _PENALTIES) | {
            "max_tokens": request.token_limit,
            "logit_bias": {int(token): bias for token, bias in request.logit_bias.items()},
            "stop": [stop for stop in request.stop if stop],
        }
        return self._chat(request, options) if isinstance(request, ChatRequest) else self._plain(request, options)

    def _plain(self, request: CompletionRequest, options: dict[str, Any]) -> list[Choice]:
        options |= {"logprobs": request.logprobs, "prompt_logprobs": request.logprobs if request.echo else None}
        choices = []
        for prompt in request.prompt:
            if isinstance(prompt, str):
                self._refuse_hopeless(prompt)
                ids, text = self._tokenizer.encode(prompt), prompt
            else:
                ids, text = prompt, self._decode(prompt) if request.echo else ""
            choices += [Choice(ids, i, options, echo=text if request.echo else None) for i in range(request.n)]
        return choices

    def _chat(self, request: ChatRequest, options: dict[str, Any]) -> list[Choice]:
        options |= {"logprobs": request.top_logprobs if request.logprobs else None}
        self._refuse_hopeless("".join(message.content for message in request.messages))
        prompt = self._renderer.render(request)
        constraint = None
        if grammar := reply_grammar(request, thinking=prompt.thinking, may_think=prompt.may_think):
            if request.ignore_eos:
                raise ApiError("ignore_eos cannot be combined with a grammar, which has an end", param="ignore_eos")
            with self._compiler_lock:
                compiler = self._compiler
            constraint = compiler.compile(grammar)
        calls: CallPlaces = "anywhere" if request.reply_schema is None else "first"
        calls = calls if request.shown_tools else "nowhere"
        return [
            Choice(
                prompt.token_ids,
                sample,
                options,
                constraint and constraint.copy(),
                ReplyParser(thinking=prompt.thinking, calls=calls),
            )
            for sample in range(request.n)
        ]

    def _decode(self, ids: list[int]) -> str:
        return self._llm.tokenizer.decode(ids) if self._llm.tokenizer else ""

    def _refuse_hopeless(self, text: str) -> None:
        """Tokenizing megabytes takes seconds, so count a huge text slice by slice, and stop once it cannot fit."""
        if len(text) <= max(_QUICK_CHARACTERS, 8 * self._llm.max_context):
            return
        least = 0
        for start in range(0, len(text), _SLICE):
            least += len(self._tokenizer.encode(text[start : start + _SLICE])) - _TOKENS_A_CUT
            if least > self._llm.max_context:
                raise ContextLengthError(
                    f"the prompt has at least {least} tokens, and the context is {self._llm.max_context}"
                )

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._llm.tokenizer is None:
            raise ApiError("the model has no tokenizer, so it takes only token ids, at /v1/completions")
        return self._llm.tokenizer

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        tokenizer, engine = self._tokenizer, self._llm.engine
        return GrammarCompiler(
            tokenizer.token_bytes,
            tokenizer.special_ids,
            engine.eos_ids,
            lambda text: tokenizer.encode(text, add_special_tokens=False),
            max(engine.vocab, len(tokenizer.token_bytes)),
        )
