"""A worker on models unlike the scripted one."""

import asyncio
import json
from collections import Counter

import jsonschema
import pytest

from kvfold import LLM
from kvfold.server import inbox
from kvfold.server.apis import ChatRequest, CompletionRequest
from kvfold.server.errors import Failure
from kvfold.server.json_text import encode_body
from kvfold.server.options import ServerOptions
from kvfold.server.service import Delta, Job
from kvfold.server.worker import Worker
from tests.engine.helpers import idle
from tests.server.process import wait_until
from tests.tiny_models import save_sentencepiece, save_tiny_model

UNIT = {"type": "object", "properties": {"unit": {"enum": ["°C", "°F"]}}, "required": ["unit"]}
UNIT["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "temperature", "parameters": UNIT}}]
QUESTION = [{"role": "user", "content": "How warm is it?"}]


def ask(llm, **fields):
    """The first choice, or the failure."""
    request = (ChatRequest if "messages" in fields else CompletionRequest).parse(json.dumps(fields).encode())

    async def collect():
        return [
            event async for events in Worker(llm, "model").generate(request.job(ServerOptions())) for event in events
        ]

    first, *deltas = asyncio.run(collect())
    if isinstance(last := [first, *deltas][-1], Failure):
        return last
    answer = request.answer(first)
    for delta in deltas:
        answer.keep(delta)
    return json.loads(encode_body(answer.whole()))["choices"][0]


def check_forced_call(llm):
    choice = ask(llm, messages=QUESTION, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=0)
    (call,) = choice["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), UNIT)


def test_sentencepiece_with_an_added_space(tmp_path):
    save_sentencepiece(save_tiny_model(tmp_path, "baichuan"), prefix_space=True)
    with LLM(tmp_path, threads=1, speculate="ngram") as llm:
        check_forced_call(llm)
        prompt = [llm.tokenizer.bos_id, *llm.tokenizer.encode("the birds")]
        choice = ask(llm, prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    scores = choice["logprobs"]
    assert (choice["text"], scores["text_offset"][:2]) == ("the birds", [0, 0])
    assert choice["text"][scores["text_offset"][-1] :] == scores["tokens"][-1]


def test_a_model_with_no_tokenizer_takes_token_ids(tmp_path):
    with LLM(save_tiny_model(tmp_path, tokenizer=False), threads=1) as llm:
        expected = llm.generate([5, 6], max_tokens=3, temperature=0).token_ids
        choice = ask(llm, prompt=[5, 6], max_tokens=3, temperature=0, logprobs=0)
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in expected]
        assert "no tokenizer" in ask(llm, messages=QUESTION).message


def test_tags_that_the_tokenizer_counts_as_special(tmp_path):
    file = save_tiny_model(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace('"special": false', '"special": true'))
    with LLM(tmp_path, threads=1) as llm:
        (opening,) = llm.tokenizer.encode("<think>")
        assert opening in llm.tokenizer.special_ids
        fields = {"logit_bias": {str(opening): 100}, "max_tokens": 2}
        assert ask(llm, messages=QUESTION, **fields)["message"]["reasoning_content"] == "<think>"
        assert ask(llm, prompt="a", **fields)["text"] == ""
        check_forced_call(llm)


def test_a_grammar_ignores_an_eos_id_that_the_model_does_not_have(tmp_path):
    with LLM(save_tiny_model(tmp_path, eos_token_id=[2, 5000]), threads=1) as llm:
        check_forced_call(llm)


def test_the_listed_context_is_one_that_the_memory_holds(tmp_path):
    with LLM(save_tiny_model(tmp_path), threads=1, kv_memory="100kB") as llm:
        context = Worker(llm, "model").context
        assert context < llm.max_context
        prompt = [5] * (context - 2)
        assert ask(llm, prompt=prompt, max_tokens=2, ignore_eos=True)["finish_reason"] == "length"
        assert ask(llm, prompt=prompt, max_tokens=32_000, ignore_eos=True)["finish_reason"] == "length"
        assert ask(llm, prompt=[*prompt, 5, 5]).code == "context_length_exceeded"


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_an_unread_stream_pauses_and_then_gives_the_same_reply_in_small_batches(tmp_path, monkeypatch, family):
    monkeypatch.setattr(inbox, "MAX_BACKLOG", 100)
    options = {"max_tokens": 250, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": 20}

    async def read_late(llm):
        batches = Worker(llm, "model").generate(Job([[5, 6]], options, stream=True, n=2))
        await anext(batches)
        wait_until(lambda: llm.stats().generated_tokens and idle(llm))
        assert (llm.stats().generated_tokens, llm.stats().kv_active_bytes) == (101, 0)
        return [batch async for batch in batches]

    with LLM(save_tiny_model(tmp_path, family), threads=1) as llm:
        batches = asyncio.run(read_late(llm))
        assert llm.stats().prompt_tokens == 4
        expected = llm.generate([5, 6], n=2, **options)
    assert max(map(len, batches)) < 50
    for index, reply in enumerate(expected):
        scores = [each.logprob for batch in batches for d in batch if d.index == index for each in d.logprobs]
        assert scores == [each.logprob for each in reply.logprobs]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_echo_comes_in_small_batches_and_others_run_between_them(tmp_path, stream):
    prompt, sizes = [5, 6, 7] * 400, Counter()
    options = {"max_tokens": 1, "ignore_eos": True, "logprobs": 20, "prompt_logprobs": 20}

    async def read(llm):
        deltas = []
        async for batch in Worker(llm, "model").generate(Job([prompt], options, stream=stream, echo=True)):
            deltas += (new := [event for event in batch if isinstance(event, Delta)])
            sizes[turns] += sum(len(delta.logprobs) for delta in new)
        return deltas

    async def count_turns_during(task):
        nonlocal turns
        task = asyncio.create_task(task)
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        return task.result()

    turns = 0
    with LLM(save_tiny_model(tmp_path), threads=1) as llm:
        deltas = asyncio.run(count_turns_during(read(llm)))
        assert "".join(delta.echo for delta in deltas) == llm.tokenizer.decode(prompt)
    assert (sizes.total(), sum(delta.new_tokens for delta in deltas)) == (len(prompt) + 1, 1)
    assert max(sizes.values()) <= 128


@pytest.mark.hub
def test_smollm2_whose_template_drops_tools():
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1) as llm:
        check_forced_call(llm)
