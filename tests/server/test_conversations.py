"""From each API's conversation to the chat that the engine is given."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvfold.server import limits
from kvfold.server.apis import ChatRequest, MessagesRequest, ResponsesRequest
from kvfold.server.errors import ApiError
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted
from tests.server.front import HELLO, deltas

BILLING = "x-anthropic-billing-header: cc_version=2.1.0.abc; cch=12345;"


def chat_of(schema, server=None, **fields):
    request = schema.parse(json.dumps({"messages": HELLO, "input": HELLO} | fields).encode())
    return request.job(ServerOptions(**server or {})).prompts[0]


def turns(chat):
    return [(message["role"], message["content"]) for message in chat.messages]


def text(words):
    return {"type": "text", "text": words}


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


@pytest.mark.parametrize(
    "system",
    [
        f"{BILLING}\nBe brief.\nBe kind.",
        f"{BILLING}\r\n\r\nBe brief.\nBe kind.",
        f"{BILLING} Be brief.\nBe kind.",
        f"Be brief.\n{BILLING}\nBe kind.",
        [text(f"{BILLING}\nBe brief."), text("Be kind.")],
        [text("x-anthropic-billing-header: 1"), text("Be brief.\nBe kind.")],
    ],
)
def test_only_the_billing_line_goes(system):
    expected = [("system", "Be brief.\nBe kind."), ("user", BILLING)]
    asked = {"role": "user", "content": BILLING}
    assert turns(chat_of(MessagesRequest, system=system, messages=[asked])) == expected
    assert turns(chat_of(MessagesRequest, messages=[{"role": "system", "content": system}, asked])) == expected


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "é", '"'])).map("".join))
@example("cut \ud83d")
def test_a_lone_surrogate_anywhere_is_a_replacement_character(words):
    mended = words.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    call = {"id": words, "name": "f", "arguments": json.dumps({words: words})}
    messages = [{"role": "user", "content": words}, {"role": "assistant", "tool_calls": [{"function": call}]}]
    items = [messages[0], {"type": "function_call", **call}]
    for chat in (chat_of(ChatRequest, messages=messages), chat_of(ResponsesRequest, input=items)):
        asked, called = chat.messages
        assert asked["content"] == mended
        assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {mended: mended}


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({"type": "tool_reference", "tool_name": "find"}, "The tool find is available."),
        (
            {"type": "search_result", "title": "Oslo", "source": "atlas", "content": [text("Cold."), text("Wet.")]},
            "<search_result>\nTitle: Oslo\nSource: atlas\nCold.\nWet.\n</search_result>",
        ),
        (
            {"type": "document", "title": "Oslo", "context": "Old.", "source": {"type": "text", "data": "Cold."}},
            "<document>\nTitle: Oslo\nContext: Old.\nCold.\n</document>",
        ),
        (
            {"type": "document", "source": {"type": "content", "content": [text("Cold.")]}},
            "<document>\nCold.\n</document>",
        ),
    ],
)
def test_blocks_that_hold_text_reach_the_prompt(block, expected):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    chat = chat_of(MessagesRequest, messages=[{"role": "user", "content": [result, block, text("Well?")]}])
    assert turns(chat) == [("tool", expected), ("user", f"{expected}\nWell?")]


@pytest.mark.parametrize(
    "source", [{"type": "base64", "data": "JVBE"}, {"type": "content", "content": [{"type": "audio"}]}]
)
def test_a_document_that_is_not_text_is_refused(source):
    with pytest.raises(ApiError, match="only text"):
        chat_of(MessagesRequest, messages=[{"role": "user", "content": [{"type": "document", "source": source}]}])


def test_every_api_passes_on_the_ids_of_calls_and_results():
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f"}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
    items = [{"type": kind, "call_id": "a", "name": "f"} for kind in ("function_call", "function_call_output")]
    for chat in (
        chat_of(ChatRequest, messages=[called, {"role": "tool", "tool_call_id": "a"}]),
        chat_of(MessagesRequest, messages=[used, result]),
        chat_of(ResponsesRequest, input=items),
    ):
        assert chat.messages[0]["tool_calls"][0]["id"] == chat.messages[1]["tool_call_id"] == "a"


def test_a_message_from_another_agent():
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    assert turns(chat_of(ResponsesRequest, input=[item])) == [("user", "Message from /root to /root/a:\nTask:\nCount.")]


def test_tools_that_items_bring_can_be_called():
    space = {"type": "namespace", "name": "clock", "tools": [function("now")]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [function("b"), function("a", description="New.")]},
        *HELLO,
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "time"}},
        {"type": "tool_search_output", "call_id": "s", "tools": [space]},
    ]
    fields = {"input": items, "tools": [function("a"), {"type": "tool_search"}]}
    chat = chat_of(ResponsesRequest, **fields)
    assert [tool.name for tool in chat.tools] == ["a", "b", "clock.now"]
    assert chat.tools[0].shown["function"]["description"] == "New."
    assert turns(chat) == [("user", "Hello"), ("assistant", ""), ("tool", "The tool clock.now is available.")]
    assert chat.messages[1]["tool_calls"][0]["function"] == {"name": "tool_search", "arguments": {"query": "time"}}
    answer = ResponsesRequest.parse(json.dumps(fields).encode()).answer(Accepted("model", 1))
    for delta in deltas(("call", "clock.now"), ("called", "")):
        answer.keep(delta)
    assert {"namespace": "clock", "name": "now"}.items() <= answer.whole()["output"][0].items()


def test_each_setting_of_a_configuration_update_holds_until_the_next():
    def after(*updates):
        items = [*HELLO, *({"type": "configuration_update"} | update for update in updates)]
        tools = [function("a"), {"type": "namespace", "name": "n", "tools": [function("b")]}]
        chat = chat_of(ResponsesRequest, input=items, tools=tools, reasoning={"effort": "low"})
        assert turns(chat) == [("user", "Hello")]
        return chat.think, chat.schema, [tool.name for tool in chat.tools]

    first = {"reasoning": {"effort": "high"}, "tools": {"remove": [{"type": "namespace", "name": "n"}]}}
    entries = [{"reference": function("b", namespace="n")}, {"definition": function("c")}]
    second = {"text": {"format": {"type": "json_object"}}, "tools": {"add": entries}}
    assert after(first) == ("high", None, ["a"])
    assert after(first, second) == ("high", {"type": "object"}, ["a", "n.b", "c"])
    assert after({"tools": {"replace": entries}}) == ("low", None, ["n.b", "c"])
    with pytest.raises(ApiError, match="'z'"):
        after({"tools": {"add": [{"reference": function("z")}]}})


def test_the_most_items_that_one_reply_can_have():
    items = [{"role": "assistant", "content": str(number)} for number in range(limits.MAX_MESSAGES)]
    expected = "\n".join(item["content"] for item in items)
    assert turns(chat_of(ResponsesRequest, input=items)) == [("assistant", expected)]


ON, OFF = {"think": True, "thinking_budget": 9}, {"think": False}


@pytest.mark.parametrize(
    ("schema", "server", "fields", "think", "budget"),
    [
        (ChatRequest, {}, {}, None, None),
        (ChatRequest, ON, {}, True, 9),
        (ChatRequest, ON, {"enable_thinking": False, "reasoning_effort": "low", "thinking_budget": 0}, False, 0),
        (ChatRequest, ON, {"reasoning_effort": "none"}, "none", 9),
        (ChatRequest, OFF, {"reasoning_effort": "low"}, "low", None),
        (ChatRequest, OFF, {"think": True}, True, None),
        (ChatRequest, OFF, {"think": "high"}, "high", None),
        (ResponsesRequest, OFF, {}, False, None),
        (ResponsesRequest, ON, {"reasoning": {"effort": "high"}, "thinking_budget": 3}, "high", 3),
        (MessagesRequest, ON, {}, True, 9),
        (MessagesRequest, OFF, {"output_config": {"effort": "low"}}, False, None),
        (MessagesRequest, OFF, {"thinking": {"type": "enabled", "budget_tokens": 5}}, True, 5),
        (MessagesRequest, {}, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low", None),
        (MessagesRequest, ON, {"thinking": {"type": "disabled"}}, False, 9),
        (MessagesRequest, ON, {"thinking": {"type": "between_tools"}}, False, 9),
    ],
)
def test_a_request_says_how_to_think_or_else_the_server_does(schema, server, fields, think, budget):
    chat = chat_of(schema, server, **fields)
    assert (chat.think, chat.thinking_budget, chat.variables) == (think, budget, {})


def test_messages_that_say_nothing_of_thinking_turn_off_only_a_templates_own_switch():
    chat = chat_of(MessagesRequest, output_config={"effort": "high"})
    assert (chat.think, chat.variables) == ("high", {"enable_thinking": False, "thinking": False})
