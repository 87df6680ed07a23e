"""Turns a chat request into a prompt, and describes its tools where the model's template would not."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from kvfold.engine.prompts import PromptEncoder
from kvfold.errors import KvfoldError
from kvfold.server.errors import ApiError
from kvfold.server.reply import CALL, END_CALL, END_THINK, TAGS, THINK, Piece, ReplyParser
from kvfold.server.schemas import ChatRequest

Json = dict[str, Any]

_TOOLS = """You can call the tools below. Each line describes one, with the JSON schema of its arguments.
<tools>
{tools}
</tools>
To call a tool, write exactly this, once for each call. Its result will come back inside <tool_response> tags.
<tool_call>
{{"name": "the tool's name", "arguments": {{...}}}}
</tool_call>"""

_RESERVED = {"self", "messages", "tools", "chat_template", "add_generation_prompt"}


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    thinking: bool  # it ends inside a thought
    may_think: bool  # the model may open one itself


class ChatRenderer:
    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._tokenizer = tokenizer = encoder.tokenizer
        # Some tokenizers count the tags as special tokens. The reply's parser and its grammar must still see them.
        self.tag_ids = frozenset(id for id in tokenizer.special_ids if self._text([id]) in TAGS)

    def render(self, request: ChatRequest) -> ChatPrompt:
        if reserved := _RESERVED & request.chat_template_kwargs.keys():
            raise ApiError(f"chat_template_kwargs cannot set {min(reserved)!r}", param="chat_template_kwargs")
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
            if not message["tool_calls"]:
                del message["tool_calls"]  # templates test for the key
        tools = [tool.model_dump(exclude_none=True) for tool in request.shown_tools]
        if not self._writes_hermes:
            messages, tools = _in_plain_messages(messages, tools, has_system=self._has_system), []
        ids = self._encoder.chat(messages, tools or None, request.chat_template_kwargs)
        end = self._text(ids[-16:]).rstrip()
        return ChatPrompt(ids, end.endswith(THINK), self._can_think and not end.endswith(END_THINK))

    @cached_property
    def _can_think(self) -> bool:
        return THINK.encode() in self._tokenizer.token_bytes or THINK in (self._tokenizer.chat_template or "")

    @cached_property
    def _has_system(self) -> bool:
        return "probe" in self._probe([{"role": "system", "content": "probe"}, {"role": "user", "content": "a"}])

    @cached_property
    def _writes_hermes(self) -> bool:
        """Whether the template shows tools and their results, and writes a call as we would read it."""
        call = {"id": "call00001", "type": "function", "function": {"name": "called", "arguments": {"x": 1}}}
        messages: list[Json] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "its_result", "tool_call_id": call["id"]},
        ]
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": "offered", "description": "b", "parameters": parameters}}
        text = self._probe(messages, [tool])
        read = ReplyParser(thinking=False, calls="anywhere").feed(text[text.rfind(CALL) :], last=True)
        return "offered" in text and "its_result" in text and Piece("call", "called") in read

    def _probe(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return self._text(self._tokenizer.encode_chat(messages, tools=tools))
        except KvfoldError:  # a template says that it lacks a role by raising
            return ""

    def _text(self, ids: list[int]) -> str:
        return b"".join(self._tokenizer.token_bytes[id] for id in ids).decode(errors="replace")


def _in_plain_messages(messages: list[Json], tools: list[Json], *, has_system: bool) -> list[Json]:
    """The chat, with its tools, calls and results written into the text of ordinary messages."""
    plain: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # one turn for them all, since some templates insist that roles alternate
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [f"{CALL}\n{_dumps(call['function'])}\n{END_CALL}" for call in message.pop("tool_calls", ())]
            plain.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if not tools:
        return plain
    described = _TOOLS.format(tools="\n".join(_dumps(tool["function"]) for tool in tools))
    first, *rest = plain
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{described}"}, *rest]
    if has_system:
        return [{"role": "system", "content": described}, *plain]
    return [first | {"content": f"{described}\n\n{first['content']}"}, *rest]


def _dumps(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
