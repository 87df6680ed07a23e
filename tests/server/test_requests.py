import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.server import limits
from kvfold.server.apis import ROUTES, ChatRequest, CompletionRequest, MessagesRequest, ResponsesRequest
from kvfold.server.errors import ApiError
from kvfold.server.options import ServerOptions

CHAT = {"messages": [{"role": "user", "content": "你好\r\n"}]}
TOOL = {"type": "function", "function": {"name": "f"}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def parse(schema, fields):
    return schema.parse(json.dumps(fields).encode()).job(ServerOptions())


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": True}, "n"),
        ({"think": 1}, "think"),
        ({"thinking_budget": -1}, "thinking_budget"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"audio": {"voice": "a"}}, "audio"),
        ({"functions": [TOOL["function"]]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": 'f"}'}}]}, "tools[0].function.name"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tools": [{"function": {"name": "f", "parameters": {"title": "a" * limits.MAX_SCHEMA_BYTES}}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": "function"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
def test_a_refusal_names_the_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        parse(ChatRequest, CHAT | fields)
    assert (refusal.value.failure.status, refusal.value.failure.param) == (400, param)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "end", "echo": True}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"prompt": ["a"] * 33, "n": 2}, "n"),
        *(({"prompt": prompt}, "prompt") for prompt in (None, 1, [1.0], [True], [1, "a"], [["a"]])),
    ],
)
def test_a_refused_completion_names_the_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        parse(CompletionRequest, {"prompt": "a"} | fields)
    assert refusal.value.failure.param == param


def test_fields_that_ask_for_nothing_are_ignored():
    idle = {"modalities": ["text"], "functions": [], "audio": None, "n": None, "metadata": {}, "mirostat": nested(63)}
    assert parse(ChatRequest, CHAT | idle) == parse(ChatRequest, CHAT)
    assert parse(ChatRequest, CHAT | {"max_tokens": 5, "max_completion_tokens": 0}).options["max_tokens"] == 0


def test_a_body_as_an_editor_saves_it():
    saved = json.dumps(CHAT, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    assert ChatRequest.parse(saved).job(ServerOptions()) == parse(ChatRequest, CHAT)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (json.dumps(CHAT, ensure_ascii=False).encode("gbk"), "UTF-8"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "object"),
        (json.dumps(CHAT | {"x": nested(64)}).encode(), "64 levels"),
    ],
)
def test_a_body_that_cannot_be_read(body, cause):
    with pytest.raises(ApiError, match=cause):
        ChatRequest.parse(body)


@pytest.mark.parametrize(
    ("schema", "fields", "cause"),
    [
        (ResponsesRequest, {"previous_response_id": "resp_1"}, "stores nothing"),
        (ResponsesRequest, {"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        (ResponsesRequest, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        (ResponsesRequest, {"input": []}, "empty"),
        (ResponsesRequest, {"tools": [{"type": "function", "name": "f"}] * 2}, "same name"),
        (ResponsesRequest, {"background": True}, "background"),
        (ResponsesRequest, {"tools": [{"type": "local_shell"}]}, "local_shell"),
        (ResponsesRequest, {"tool_choice": {"type": "function", "name": "g"}}, "'g'"),
        (MessagesRequest, {"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "only text"),
        (MessagesRequest, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        (MessagesRequest, {"tool_choice": {"type": "any"}}, "no tool"),
    ],
)
def test_the_other_apis_name_the_cause(schema, fields, cause):
    with pytest.raises(ApiError, match=cause):
        parse(schema, CHAT | {"input": "a"} | fields)


WORDS = st.sampled_from(
    [
        *("type", "function", "name", "text", "role", "user", "assistant", "content", "tool_calls", "arguments"),
        *("tool_use", "tool_result", "function_call", "namespace", "custom", "tools", "format", "json_schema"),
        *("document", "source", "configuration_update", "tool_search_output", "add", "reference", "definition"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.sampled_from(sorted({name for schema in ROUTES.values() for name in schema.model_fields})), VALUES)
def test_any_value_is_read_or_refused(name, value):
    for schema in ROUTES.values():
        try:
            job = parse(schema, CHAT | {"prompt": "a", "input": "a", name: value})
        except ApiError:
            continue
        assert job.n * len(job.prompts) <= limits.MAX_CHOICES
        assert job.prompts or schema.__name__.startswith("Ollama")  # whose empty requests load a model


@pytest.mark.parametrize("schema", [ChatRequest, ResponsesRequest, MessagesRequest])
@pytest.mark.parametrize("kind", ["file", "input_audio", "video_url"])
def test_a_part_that_is_not_text_is_named(schema, kind):
    messages = [{"role": "user", "content": [{"type": kind}]}]
    with pytest.raises(ApiError, match=f"only text.*{kind}|a part of type '{kind}' is not supported"):
        parse(schema, CHAT | {"messages": messages, "input": messages})
