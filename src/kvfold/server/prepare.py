"""The slow work that comes before a request is queued: templates, tokens and grammars. It runs off the event loop."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvfold.engine import LLM
from kvfold.engine.prompts import PromptEncoder
from kvfold.server.chat import ChatRenderer
from kvfold.server.errors import ApiError
from kvfold.server.grammar import Constraint, GrammarCompiler, reply_grammar
from kvfold.server.reply import CallPlaces, ReplyParser
from kvfold.server.schemas import ChatRequest, CompletionRequest
from kvfold.server.service import AnyRequest

_SAME_NAME = {"temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos", "cache_salt"}
_PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True)
class Choice:
    """One sequence to generate."""

    prompt: list[int]
    sample: int  # which of its prompt's `n`
    options: dict[str, Any]
    constraint: Constraint | None = None
    parser: ReplyParser | None = None
    echo: str | None = None
    shown: frozenset[int] = frozenset()  # special tokens that the parser reads


class Preparer:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._compiler_lock = threading.Lock()

    def choices(self, request: AnyRequest) -> Iterator[Choice]:
        """One at a time, so that a prompt which is refused spares the work on those after it."""
        options = request.model_dump(include=_SAME_NAME | _PENALTIES) | {
            "max_tokens": request.token_limit,
            "logit_bias": {int(token): bias for token, bias in request.logit_bias.items()},
            "stop": [stop for stop in request.stop if stop],
        }
        return self._chat(request, options) if isinstance(request, ChatRequest) else self._plain(request, options)

    def _plain(self, request: CompletionRequest, options: dict[str, Any]) -> Iterator[Choice]:
        options |= {"logprobs": request.logprobs, "prompt_logprobs": request.logprobs if request.echo else None}
        for prompt in request.prompt:
            if isinstance(prompt, str):
                ids, text = self._encoder.text(prompt), prompt
            else:
                ids, text = prompt, self._decode(prompt) if request.echo else ""
            yield from (Choice(ids, i, options, echo=text if request.echo else None) for i in range(request.n))

    def _chat(self, request: ChatRequest, options: dict[str, Any]) -> Iterator[Choice]:
        options |= {"logprobs": request.top_logprobs if request.logprobs else None}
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
        for sample in range(request.n):
            parser, own = ReplyParser(thinking=prompt.thinking, calls=calls), constraint and constraint.copy()
            yield Choice(prompt.token_ids, sample, options, own, parser, shown=self._renderer.tag_ids)

    def _decode(self, ids: list[int]) -> str:
        return self._llm.tokenizer.decode(ids) if self._llm.tokenizer else ""

    @property
    def _encoder(self) -> PromptEncoder:
        if self._llm.tokenizer is None:
            raise ApiError("the model has no tokenizer, so it takes only token ids, at /v1/completions")
        return PromptEncoder(self._llm.tokenizer, self._llm.max_context)

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._encoder)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        tokenizer, engine = self._encoder.tokenizer, self._llm.engine
        return GrammarCompiler(
            tokenizer.token_bytes,
            tokenizer.special_ids - self._renderer.tag_ids,
            [id for id in engine.eos_ids if 0 <= id < engine.vocab],  # a config may name others, which are never drawn
            lambda text: tokenizer.encode(text, add_special_tokens=False),
            max(engine.vocab, len(tokenizer.token_bytes)),
        )
