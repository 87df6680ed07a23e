"""Thoughts that kvfold closes, on a model that says its lines."""

import json

import pytest

from kvfold import LLM, KvfoldError
from kvfold.chat.request import Chat
from tests.server.scripted_model import EOS, save_scripted_model

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "now"}]
LINES = {
    "@quits": ["<think>I give", " up."],
    "@long": ["<think>a", *(f" w{number}" for number in range(40))],
    "@euro": ["<think>It costs ", "â", "Ĥ", "¬", " only"],
    "@calls": ["<think>Look.", '\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'],
    "@mute": ["<think>Hm.</think>"],
    "\n\n": ["Done."],  # the end of the text that closes a thought
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"), LINES)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1) as llm:
        yield llm


def chat(llm, cue, **options):
    return llm.chat(HELLO, temperature=0, chat_template_kwargs={"cue": cue}, **options)


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_turn_that_ends_inside_a_thought_goes_on(llm, tools):
    reply = chat(llm, "@quits", tools=tools, logprobs=0)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("I give up.", "Done.", "stop")
    assert reply.token_ids.index(EOS) == len(reply.token_ids) - 1
    assert [each.token_id for each in reply.logprobs] == reply.token_ids


def test_a_thought_is_followed_by_an_answer(llm):
    reply = chat(llm, "@mute", max_tokens=12)
    assert (reply.reasoning, bool(reply.content)) == ("Hm.", True)


def test_a_call_in_a_thought_that_is_never_closed_is_a_call(llm):
    reply = chat(llm, "@calls", tools=TOOLS)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Look.", "", "stop")
    assert [call["function"] for call in reply.tool_calls] == [{"name": "now", "arguments": {}}]


@pytest.mark.parametrize(("options", "thought"), [({"thinking_budget": 2}, "a w0 w1"), ({"think": False}, "a")])
def test_a_thought_is_closed_at_its_budget(llm, options, thought):
    reply = chat(llm, "@long", **options)
    assert (reply.reasoning, reply.content) == (thought, "Done.")


def test_a_thought_is_not_closed_inside_a_character(llm):
    assert chat(llm, "@euro", thinking_budget=1, tools=TOOLS).reasoning == "It costs €"


@pytest.mark.parametrize("budget", [None, 39])
def test_a_thought_leaves_room_for_an_answer(llm, budget):
    reply = chat(llm, "@long", max_tokens=40, thinking_budget=budget)
    assert (reply.reasoning[:7], reply.content, reply.finish_reason) == ("a w0 w1", "Done.", "stop")


def test_a_thought_is_closed_before_an_answer_that_has_a_schema(llm):
    asked = Chat(messages=HELLO, variables={"cue": "<think>"}, schema={"const": "yes"}, thinking_budget=3)
    *_, last = llm.engine.stream(llm.engine.chats.prompt(asked), {"temperature": 0})
    assert json.loads(last.completion.content) == "yes"


@pytest.mark.parametrize("options", [{"think": "very"}, {"think": 1}, {"thinking_budget": -1}])
def test_bad_options(llm, options):
    with pytest.raises(KvfoldError) as raised:
        llm.chat(HELLO, **options)
    assert raised.value.option in options
