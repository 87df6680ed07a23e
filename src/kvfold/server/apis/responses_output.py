"""What the Responses API sends back."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from kvfold.chat.parser import new_id
from kvfold.chat.request import Json
from kvfold.server.apis.blocks import Block, BlocksAnswer
from kvfold.server.errors import Failure
from kvfold.server.service import Accepted

# For each type of item: the prefix of its id, the name of its events, and the field that holds its text.
_ITEMS = {
    "reasoning": ("rs_", "response.reasoning_text", "text"),
    "message": ("msg_", "response.output_text", "text"),
    "function_call": ("fc_", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "response.custom_tool_call_input", "input"),
}


@dataclass(frozen=True)
class Callee:
    """A tool, as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class ResponsesAnswer(BlocksAnswer):
    """`echoed` are the request's fields that a response repeats. `callees` is by the names that the model uses."""

    def __init__(self, accepted: Accepted, echoed: Json, callees: Mapping[str, Callee]) -> None:
        super().__init__(accepted)
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())} | echoed
        self._callees = callees
        self._numbers = count()

    def opening(self) -> bytes:
        return self._send([{"type": "response.created", "response": self._body()}]) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """A real event, since Codex gives up on a stream that has only comments."""
        return self._send([{"type": "response.in_progress", "response": self._body() | {"output": []}}])

    def closing(self) -> bytes:
        body = self._body()
        return self._send([{"type": f"response.{body['status']}", "response": body}])

    def failed(self, failure: Failure) -> bytes:
        code = "server_error" if failure.status >= 500 else "invalid_prompt"  # this API has a closed list of codes
        error = {"code": code, "type": failure.code, "message": failure.message}
        return self._send(
            [{"type": "response.failed", "response": self._body() | {"status": "failed", "error": error}}]
        )

    def _send(self, events: Iterable[Json]) -> bytes:
        return super()._send(each | {"sequence_number": next(self._numbers)} for each in events)

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event(block, "response.content_part.added", part=_part(block))

    def _added(self, block: Block, text: str) -> Iterator[Json]:
        if (kind := self._type(block)) != "custom_tool_call":  # whose text is inside the JSON, and comes at the end
            yield self._event(block, f"{_ITEMS[kind][1]}.delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        _, name, field = _ITEMS[item["type"]]
        if item["type"] == "custom_tool_call":
            yield self._event(block, f"{name}.delta", delta=item[field])
        if block.kind == "call":
            yield self._event(block, f"{name}.done", name=item["name"], **{field: item[field]})
        else:
            yield self._event(block, f"{name}.done", text=block.text)
            yield self._event(block, "response.content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _event(self, block: Block, event: str, /, **fields: object) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        return {"type": event, **place, **fields} | ({"logprobs": []} if "output_text" in event else {})

    def _item(self, block: Block) -> Json:
        kind = self._type(block)
        item: Json = {"id": self._id(block), "type": kind, "status": "incomplete" if block.cut_short else "completed"}
        if block.kind != "call":
            item["content"] = [_part(block)]
            return item | {"role": "assistant"} if kind == "message" else item | {"summary": []}
        callee = self._callee(block)
        item |= {"call_id": f"call_{block.id}", "name": callee.name}
        item |= {"namespace": callee.namespace} if callee.namespace else {}
        if callee.custom:
            return item | {"input": block.arguments(cut_strings=True).get("input", "")}
        return item | {"arguments": block.text}

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name, Callee(block.name))

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._callee(block).custom else "function_call"
        return "message" if block.kind == "content" else "reasoning"

    def _id(self, block: Block) -> str:
        return _ITEMS[self._type(block)][0] + block.id

    def _body(self) -> Json:
        cut = self._finish_reason == "length"
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        return self._head | {
            "model": self._model,
            "status": "incomplete" if cut else "completed" if self._finish_reason else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": [self._item(block) for block in self._blocks],
            "usage": usage if self._finish_reason else None,
        }


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
