"""The chat page's requests. They have the form of a saved chat, so `kvfold chat` would make the same prompt."""

from dataclasses import replace
from datetime import datetime
from typing import Literal

from pydantic import Field

from kvfold.chat.events import added_text
from kvfold.chat.request import Chat, Json
from kvfold.conversation.saved import read_conversation
from kvfold.server import limits
from kvfold.server.apis.base import SamplingRequest, StreamableAnswer, first_given
from kvfold.server.apis.ollama import NDJSON, line
from kvfold.server.errors import ApiError, Failure
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, Delta, Job


class PageRequest(SamplingRequest):
    stream: Literal[True] = True
    began: str
    messages: list[Json] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    documents: list[Json] = Field([], max_length=limits.MAX_DOCUMENTS, fail_fast=True)
    asked: str
    think: bool | None = None
    max_tokens: int | None = Field(None, ge=1)

    def job(self, server: ServerOptions) -> Job:
        try:
            conversation = read_conversation({"messages": self.messages, "documents": self.documents})
            chat = Chat(messages=conversation.messages(self.asked), now=datetime.fromisoformat(self.began))
        except ValueError as error:
            raise ApiError(f"the chat cannot be read: {error}") from None
        chat = replace(chat, think=first_given(self.think, server.think), thinking_budget=server.thinking_budget)
        return Job([chat], self._options(self.max_tokens), True, progress=True)

    def answer(self, accepted: Accepted) -> "PageAnswer":
        return PageAnswer(accepted)


class PageAnswer(StreamableAnswer):
    """Each line of the stream has fields to set on the page's turn, or text to add to it."""

    media_type = NDJSON

    def __init__(self, accepted: Accepted) -> None:
        super().__init__(accepted)
        self._last = Delta(0, [], [], 0)

    def opening(self) -> bytes:
        return line({"prompt": self.prompt_tokens})

    def progress(self, tokens: int) -> bytes:
        return line({"prefilled": tokens})

    def chunks(self, delta: Delta) -> bytes:
        self.keep(delta)
        return line({"reply": added_text(delta.events, "content"), "thought": added_text(delta.events, "reasoning")})

    def keep(self, delta: Delta) -> None:
        self._last = delta

    def keep_alive(self) -> bytes:
        return line({})

    def closing(self) -> bytes:
        return line(self.whole())

    def failed(self, failure: Failure) -> bytes:
        return line(failure.openai_body())

    def whole(self) -> Json:
        last, made = self._last, self.completion_tokens
        figures = {"prompt": self.prompt_tokens, "cached": self.cached_tokens, "made": made}
        figures |= dict(zip(("drafted", "accepted"), last.drafts, strict=True))
        cut = last.finished is not None and last.finished.reason == "length"
        return {"figures": figures | {"prefill": last.seconds[0], "decode": last.seconds[1], "cut": cut}}
