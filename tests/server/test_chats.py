"""Every chat API, from its route to the scripted model and back."""

import asyncio
import json
import threading

import pytest

from kvfold import LLM
from kvfold.server.worker import LONG_BYTES, Worker
from tests.server.front import CHAT_ROUTES, HELLO, Front
from tests.server.process import PATIENCE
from tests.server.scripted_model import save_scripted_model

CONTEXT = 1024
SWITCH = "{% if enable_thinking is false %}@words{% else %}<think>\n{% endif %}"
BUDGETS = {
    "/v1/chat/completions": lambda tokens: {"thinking_budget": tokens},
    "/v1/responses": lambda tokens: {"thinking_budget": tokens},
    "/v1/messages": lambda tokens: {"thinking": {"type": "enabled", "budget_tokens": tokens}},
}
THINK = {"reasoning_effort": "low", "reasoning": {"effort": "low"}, "thinking": {"type": "adaptive"}}
WORDS = "one two; three; four"


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = save_scripted_model(tmp_path_factory.mktemp("thinker"), cue=SWITCH)
    with LLM(model, threads=1, max_context=CONTEXT) as llm:
        yield llm


@pytest.fixture(scope="module")
def worker(llm):
    return Worker(llm, "model")


def said(front, path, messages=HELLO, **fields):
    """The thought and the answer."""
    reply = front.ask(path, messages, **{"max_tokens": 60, "max_output_tokens": 60, "temperature": 0} | fields)
    if "choices" in reply:
        message = reply["choices"][0]["message"]
        return message.get("reasoning_content", ""), message["content"]
    parts = reply.get("content") or [part for item in reply["output"] for part in item["content"]]
    thought = "".join(
        part.get("thinking") or part["text"] for part in parts if part["type"] in ("thinking", "reasoning_text")
    )
    return thought, "".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_request_overrides_the_servers_switch_and_its_thought_leaves_room_for_an_answer(worker, path):
    front = Front(worker, think=False)
    assert said(front, path) == ("", WORDS)
    assert all(said(front, path, **THINK))


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_a_thought_is_closed_at_the_requests_budget_or_else_the_servers(worker, llm, path):
    front, thoughts = Front(worker, think=True, thinking_budget=3), set()
    for budget, fields in ((3, {}), (8, BUDGETS[path](8))):
        expected = llm.chat(HELLO, think=True, thinking_budget=budget, max_tokens=60, temperature=0)
        assert said(front, path, **fields) == (expected.reasoning, expected.content)
        thoughts.add(expected.reasoning)
    assert len(thoughts - {""}) == 2


def test_messages_dont_think_unless_asked(worker):
    assert said(Front(worker), "/v1/messages") == ("", WORDS)


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_text_that_was_cut_inside_an_emoji_is_answered(worker, path):
    assert said(Front(worker, think=False), path, [{"role": "user", "content": "Hi \ud83d"}]) == ("", WORDS)


def test_a_full_context_is_not_max_tokens(worker):
    reply = Front(worker).ask("/v1/messages", [{"role": "user", "content": "~" * 950}], max_tokens=500, ignore_eos=True)
    assert reply["stop_reason"] == "model_context_window_exceeded"


def test_truncation_drops_old_turns_and_later_ones_find_the_rest_cached(worker):
    front, cached = Front(worker, think=False), []
    items = [{"role": role, "content": f"{number} birds"} for number in range(200) for role in ("assistant", "user")]
    assert front.ask("/v1/responses", items)["error"]["code"] == "context_length_exceeded"
    for end in range(380, 401, 2):
        usage = front.ask("/v1/responses", items[:end], truncation="auto")["usage"]
        assert CONTEXT / 3 < usage["input_tokens"] < CONTEXT
        cached.append(usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] < 128)
    assert sum(cached) >= 8


def test_a_short_request_does_not_wait_while_long_ones_are_prepared(worker, monkeypatch):
    prepare, begun, release = worker._prepare, threading.Event(), threading.Event()

    def slow(job, inbox):
        if len(job.prompts[0]) > LONG_BYTES:
            begun.set()
            release.wait(PATIENCE)
        return prepare(job, inbox)

    async def run():
        async with Front(worker).client() as client:
            body = json.dumps({"prompt": "a" * (LONG_BYTES + 1)})
            long = [asyncio.create_task(client.post("/v1/completions", content=body)) for _ in range(6)]
            await asyncio.to_thread(begun.wait, PATIENCE)
            short = await client.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
            waiting = sum(not task.done() for task in long)
            release.set()
            await asyncio.gather(*long)
            return short.status_code, waiting

    monkeypatch.setattr(worker, "_prepare", slow)
    assert asyncio.run(run()) == (200, 6)
