"""From a chat to its prompt, and to what holds and reads its reply."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from kvfold.chat.constraint import Constraint, GrammarCompiler
from kvfold.chat.forms import THINK
from kvfold.chat.grammar import reply_grammar
from kvfold.chat.history import fit
from kvfold.chat.images import as_text, image_numbers, take_images
from kvfold.chat.parser import ReplyParser
from kvfold.chat.request import Chat
from kvfold.chat.template import Template
from kvfold.chat.thinking import asks_to_think, thought_limit
from kvfold.engine.image_spans import ImageSpans
from kvfold.engine.prompts import PromptEncoder
from kvfold.engine.text import ChatDetokenizer
from kvfold.engine.thoughts import ThoughtRules
from kvfold.engine.vision import Vision
from kvfold.errors import KvfoldError
from kvfold.forks import fork_safe_lock
from kvfold.models.text.template import check_messages


@dataclass(frozen=True)
class ChatPrompt:
    """One serves any number of samples."""

    token_ids: list[int]
    messages: Sequence[Mapping[str, Any]]  # none, if the reply goes on from the last
    images: ImageSpans | None
    eos_ids: frozenset[int]
    constraint: Constraint | None  # each sample takes a copy
    detokenizer: Callable[[Sequence[str]], ChatDetokenizer]  # makes one, given the stop strings
    thoughts: ThoughtRules


class Chats:
    """Safe to use from many threads. `vocab` counts the ids that can be drawn. `opening` starts every chat."""

    def __init__(
        self,
        encoder: PromptEncoder,
        eos_ids: Collection[int],
        vocab: int,
        opening: Sequence[Mapping[str, Any]] = (),
        vision: Vision | None = None,
    ) -> None:
        self._encoder, self._tokenizer, self._vocab = encoder, encoder.tokenizer, vocab
        self._opening, self._vision = opening, vision
        self._template = Template(self._tokenizer)
        self._form = form = self._template.form
        ends = {id for id in map(self._tokenizer.find, form.ends) if id is not None}
        self._eos_ids = frozenset(id for id in {*eos_ids, *ends} if 0 <= id < vocab)
        self._tags = self._tokenizer.special_ids.intersection(map(self._tokenizer.find, form.tags))
        self._own_tags = () if form.thought.gap else form.tags  # Harmony's tags also end a turn and start another
        self._lock = fork_safe_lock()

    def thinks(self, think: bool | str | None) -> bool:
        """Whether the model is asked to think, under this value of `Chat.think`."""
        return asks_to_think(think, self._template)

    def encode(self, chat: Chat) -> list[int]:
        return self._encode(chat)[0]

    def _encode(self, chat: Chat) -> tuple[list[int], ImageSpans | None]:
        messages, images = take_images(chat.messages)
        chat = replace(chat, messages=messages)
        check_messages(chat.messages)
        last = chat.messages[-1]
        if chat.continued and (
            last["role"] != "assistant" or last.get("tool_calls") or not isinstance(last.get("content"), str)
        ):
            raise KvfoldError("the message to continue must be the last, from the assistant, with text and no calls")
        chat = fit(self._opened(chat), self._template)
        if not images:
            return self._encoder.chat(chat, self._own_tags), None
        if self._vision is None:
            raise KvfoldError("this model reads only text")
        images, spec = [images[number] for number in image_numbers(chat.messages)], self._vision.spec
        mark, frame = spec.placeholder, ("", "")
        if not self._template.shows_images(mark):
            mark, frame = secrets.token_hex(16), spec.frame
            chat = replace(chat, messages=as_text(chat.messages, mark))
        return self._vision.place(self._encoder.rendered(chat, self._own_tags), mark, frame, images, self._tokenizer)

    def prompt(self, chat: Chat, *, ignore_eos: bool = False) -> ChatPrompt:
        (ids, images), thought = self._encode(chat), self._form.thought
        begun = chat.messages[-1]["content"] if chat.continued else None
        end = "" if chat.continued else self._tokenizer.decode(ids[-32:], skip_special_tokens=False).rstrip()
        thinking = end.endswith(thought.open)
        constraint = None
        if chat.constrained and ignore_eos:
            raise KvfoldError("ignore_eos cannot be combined with a grammar, which has an end")
        if chat.constrained or (self._eos_ids and not ignore_eos):
            may_think = self._template.thinks and not end.endswith(thought.close)
            if grammar := reply_grammar(chat, self._form, thinking=thinking, may_think=may_think):
                with self._lock:
                    compiler = self._compiler
                constraint = compiler.compile(grammar, begun or "")
        parser = partial(
            ReplyParser,
            self._form,
            chat.callable,
            thinking=thinking,
            in_json=chat.schema is not None,
            parallel=chat.parallel,
        )
        return ChatPrompt(
            ids,
            () if chat.continued else tuple(as_text(chat.messages, "") if images else chat.messages),
            images,
            self._eos_ids,
            constraint,
            lambda stops: ChatDetokenizer(self._tokenizer, stops, parser(), self._tags, begun),
            ThoughtRules(
                closing=self._ids(thought.close + thought.gap if thought != THINK else f"\n{thought.close}\n\n"),
                answer=self._ids(self._form.answer),
                opening=self._tokenizer.find(thought.open),
                budget=thought_limit(chat, self._template),
                vocab=self._vocab,
            ),
        )

    def _opened(self, chat: Chat) -> Chat:
        """The chat's own system message takes the place of the model's."""
        own = list(takewhile(lambda message: message["role"] in ("system", "developer"), chat.messages))
        opening = [message for message in self._opening if not (own and message["role"] == "system")]
        return replace(chat, messages=[*own, *opening, *chat.messages[len(own) :]]) if opening else chat

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        tokenizer = self._tokenizer
        return GrammarCompiler(
            tokenizer.token_bytes,
            tokenizer.special_ids - self._tags,
            self._eos_ids,
            self._ids,
            max(self._vocab, len(tokenizer.token_bytes)),
        )
