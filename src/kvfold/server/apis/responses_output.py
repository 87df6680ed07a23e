"""What the Responses API sends back."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from kvfold.chat.events import Item, new_id
from kvfold.chat.request import Json
from kvfold.server.apis.items import ItemsAnswer
from kvfold.server.errors import Failure
from kvfold.server.json_text import read_arguments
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


class ResponsesAnswer(ItemsAnswer):
    """`echoed` are the request's fields that a response repeats. `callees` is by the names that the model uses."""

    def __init__(self, accepted: Accepted, echoed: Json, callees: Mapping[str, Callee]) -> None:
        super().__init__(accepted)
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())} | echoed
        self._callees = callees
        self._numbers = count()

    def opening(self) -> bytes:
        return self._send([{"type": "response.created", "response": self.whole()}]) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """A real event, since Codex gives up on a stream that has only comments."""
        return self._send([{"type": "response.in_progress", "response": self.whole() | {"output": []}}])

    def closing(self) -> bytes:
        body = self.whole()
        return self._send([{"type": f"response.{body['status']}", "response": body}])

    def failed(self, failure: Failure) -> bytes:
        code = "server_error" if failure.status >= 500 else "invalid_prompt"  # this API has a closed list of codes
        error = {"code": code, "type": failure.code, "message": failure.message}
        return self._send(
            [{"type": "response.failed", "response": self.whole() | {"status": "failed", "error": error}}]
        )

    def _send(self, events: Iterable[Json]) -> bytes:
        return super()._send(each | {"sequence_number": next(self._numbers)} for each in events)

    def _opened(self, item: Item) -> Iterator[Json]:
        output = self._output(item) | {"status": "in_progress"}
        output |= {} if item.kind == "call" else {"content": []}
        yield {"type": "response.output_item.added", "output_index": item.index, "item": output}
        if item.kind != "call":
            yield self._event(item, "response.content_part.added", part=_part(item))

    def _added(self, item: Item, text: str) -> Iterator[Json]:
        if (kind := self._type(item)) != "custom_tool_call":  # whose text is inside the JSON, and comes at the end
            yield self._event(item, f"{_ITEMS[kind][1]}.delta", delta=text)

    def _closed(self, item: Item) -> Iterator[Json]:
        output = self._output(item)
        _, name, field = _ITEMS[output["type"]]
        if output["type"] == "custom_tool_call":
            yield self._event(item, f"{name}.delta", delta=output[field])
        if item.kind == "call":
            yield self._event(item, f"{name}.done", name=output["name"], **{field: output[field]})
        else:
            yield self._event(item, f"{name}.done", text=item.text)
            yield self._event(item, "response.content_part.done", part=_part(item))
        yield {"type": "response.output_item.done", "output_index": item.index, "item": output}

    def _event(self, item: Item, event: str, /, **fields: object) -> Json:
        place = {"item_id": self._id(item), "output_index": item.index}
        place |= {} if item.kind == "call" else {"content_index": 0}
        return {"type": event, **place, **fields} | ({"logprobs": []} if "output_text" in event else {})

    def _output(self, item: Item) -> Json:
        kind = self._type(item)
        output: Json = {"id": self._id(item), "type": kind, "status": "completed" if item.whole else "incomplete"}
        if item.kind != "call":
            output["content"] = [_part(item)]
            return output | {"role": "assistant"} if kind == "message" else output | {"summary": []}
        callee = self._callee(item)
        output |= {"call_id": f"call_{item.id}", "name": callee.name}
        output |= {"namespace": callee.namespace} if callee.namespace else {}
        if callee.custom:
            return output | {"input": read_arguments(item.text, cut_strings=True).get("input", "")}
        return output | {"arguments": item.text}

    def _callee(self, item: Item) -> Callee:
        return self._callees.get(item.name, Callee(item.name))

    def _type(self, item: Item) -> str:
        if item.kind == "call":
            return "custom_tool_call" if self._callee(item).custom else "function_call"
        return "message" if item.kind == "content" else "reasoning"

    def _id(self, item: Item) -> str:
        return _ITEMS[self._type(item)][0] + item.id

    def whole(self) -> Json:
        cut = self._finished is not None and self._finished.reason == "length"
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        return self._head | {
            "model": self._model,
            "status": "incomplete" if cut else "completed" if self._finished else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": [self._output(item) for item in self._items],
            "usage": usage if self._finished else None,
        }


def _part(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": item.text}
    return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": []}
