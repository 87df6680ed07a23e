"""What each API sends back, against the official clients' own types."""

import gc
import json
import math

import anthropic.types as anthropic
import openai.types as openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from kvfold.engine.results import Chunk, TokenLogprob
from kvfold.server.deltas import Choice, DeltaWriter
from kvfold.server.errors import Failure
from kvfold.server.service import Delta, ScoredToken
from tests.server.front import CHAT_ROUTES, HELLO, Front, Script, deltas

SCORE = ScoredToken(b"a", b"a", -1.0, [(b"a", -1.0), (b"\xe2", -2.0)])
TYPES = {
    "/v1/chat/completions": (ChatCompletion, TypeAdapter(ChatCompletionChunk)),
    "/v1/responses": (Response, TypeAdapter(ResponseStreamEvent)),
    "/v1/messages": (anthropic.Message, TypeAdapter(anthropic.RawMessageStreamEvent)),
}
FUNCTION = {"type": "function", "name": "f"}
FIELDS = {
    "/v1/chat/completions": {"logprobs": True, "stream_options": {"include_usage": True}},
    "/v1/responses": {
        "tools": [
            FUNCTION,
            {"type": "custom", "name": "patch"},
            {"type": "namespace", "name": "space", "tools": [FUNCTION]},
            {"type": "file_search", "vector_store_ids": ["a"]},
        ],
        "tool_choice": {"type": "allowed_tools", "tools": [FUNCTION]},
    },
    "/v1/messages": {},
}


def reply(*pieces, ending="stop"):
    return Script(*deltas(*pieces, ending=ending, scores=[SCORE]))


def call(name, arguments):
    return ("call", name), ("arguments", arguments), ("called", "")


REPLIES = {
    "thought": reply(("reasoning", "Hm."), ("content", "Yes."), ("stop", ";")),
    "calls": reply(*call("f", "{}"), *call("patch", '{"input": "a"}'), *call("space.f", "{}")),
    "cut in a thought": reply(("reasoning", "Hm"), ending="length"),
    "cut in a call": reply(("call", "patch"), ("arguments", '{"input": "a'), ending="length"),
    "odd arguments": reply(*call("patch", '{"a": 1e999, "input": "\\ud83d"}'), *call("patch", "[NaN"), ending="length"),
}


@pytest.mark.parametrize("path", CHAT_ROUTES)
@pytest.mark.parametrize("name", REPLIES)
def test_replies_and_events_have_the_sdks_types(path, name):
    front, (whole, event) = Front(REPLIES[name]), TYPES[path]
    whole.model_validate_json(json.dumps(front.ask(path, **FIELDS[path])), strict=True)
    events = front.ask(path, stream=True, **FIELDS[path])
    assert len(events) > 2
    for each in events:
        event.validate_json(json.dumps(each), strict=True)


def test_the_other_routes_have_the_sdks_types():
    front = Front(reply(("content", "a")))
    openai.Completion.model_validate(front.ask("/v1/completions", logprobs=2))
    for chunk in front.ask("/v1/completions", logprobs=2, stream=True, stream_options={"include_usage": True}):
        for choice in chunk["choices"]:  # OpenAI's own chunks have null here too, which its type does not allow
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        openai.Completion.model_validate(chunk)
    assert anthropic.MessageTokensCount.model_validate(front.ask("/v1/messages/count_tokens")).input_tokens == 1
    for model in (front.send("GET", "/v1/models").json()["data"][0], front.send("GET", "/v1/models/a").json()):
        assert openai.Model.model_validate(model).id == anthropic.ModelInfo.model_validate(model).id == "model"


@pytest.mark.parametrize("failure", [Failure("gone", 503, code="replica_lost"), Failure("bad", code="some_code")])
def test_failures_have_the_sdks_types(failure):
    front = Front(Script(failure))
    chat, responses, messages = (front.ask(path, stream=True)[-1] for path in CHAT_ROUTES)
    assert openai.ErrorObject.model_validate(chat["error"]).code == failure.code
    assert TYPES["/v1/responses"][1].validate_python(responses).response.error.type == failure.code
    assert anthropic.ErrorResponse.model_validate(messages).error.message == failure.message
    assert front.ask("/v1/messages") == messages


def test_a_reply_that_was_cut_in_its_thought_says_so():
    front = Front(REPLIES["cut in a thought"])
    assert front.ask("/v1/chat/completions")["choices"][0]["finish_reason"] == "length"
    assert front.ask("/v1/responses")["incomplete_details"] == {"reason": "max_output_tokens"}
    full = "model_context_window_exceeded"
    for most, reason in ((2, "max_tokens"), (3, full), (None, full)):
        assert front.ask("/v1/messages", max_tokens=most)["stop_reason"] == reason
        assert front.ask("/v1/messages", max_tokens=most, stream=True)[-2]["delta"]["stop_reason"] == reason


def test_a_number_that_no_float_holds_is_never_infinity():
    body = json.dumps({"messages": HELLO, "input": "a", "tools": [FUNCTION | {"parameters": {"maximum": math.inf}}]})
    front = Front(reply(*call("f", '{"a": 1e999}'), ("call", "f"), ("arguments", '{"a": -1e999, "b"'), ending="length"))
    text = front.send("POST", "/v1/messages", json={"messages": HELLO}).text
    assert ('"input":{"a": 1e999}' in text, '"input":{"a":null}' in text) == (True, True)
    for stream in ("false", "true"):
        given = body.replace("Infinity", "1e999")[:-1] + f', "stream": {stream}}}'
        response = front.send("POST", "/v1/responses", content=given)
        assert '"maximum":null' in response.text
        assert "Infinity" not in response.text


@pytest.mark.parametrize("logprob", [-math.inf, math.nan])
def test_a_logprob_is_always_a_number(logprob):
    (delta,) = DeltaWriter(0, Choice([1], 0, ""), None).write(Chunk("", [1], [TokenLogprob(1, logprob, {1: logprob})]))
    assert (delta.logprobs[0].logprob, delta.logprobs[0].top[0][1]) == (-9999, -9999)


@pytest.mark.parametrize(
    ("path", "fields"), [("/v1/chat/completions", {"logprobs": True}), ("/v1/completions", {"logprobs": 20})]
)
def test_unstreamed_logprobs_leave_nothing_for_the_collector_to_walk(path, fields):
    """A collection stops every request for as long as it takes, which goes by the number of objects."""
    tokens, counts = 2000, []

    class Long:
        async def generate(self, job):
            yield await anext(Script().generate(job))
            gc.freeze()
            try:
                for _ in range(tokens):
                    yield [Delta(0, [], [ScoredToken(b"a", b"a", -1.0, [(b"b", -2.0) for _ in range(20)])], 1)]
                gc.collect()
                counts.append(len(gc.get_objects()))
            finally:
                gc.unfreeze()
            yield deltas(ending="length")

    scores = Front(Long()).ask(path, **fields)["choices"][0]["logprobs"]
    assert {len(values) for values in scores.values() if values} == {tokens}
    assert counts[0] < tokens / 4
