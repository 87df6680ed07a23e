import random

import pytest

from tests.engine.helpers import bit_exact, finish, idle, ids, pages, step, submit


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt(make):
    llm = make(step_tokens=64)
    _, stream = submit(llm, ids(3), max_tokens=50)
    step(llm)
    long, _ = submit(llm, ids(1000, 1), max_tokens=1)
    step(llm, 3)
    assert (len(stream), long.cache.table.length) == (4, 3 * 63)
    _, short = submit(llm, ids(40, 2), max_tokens=1)
    step(llm)
    assert short[-1].completion
    finish(llm)


def test_short_prompts_cannot_starve_a_long_one(make):
    llm = make(step_tokens=64)
    _, events = submit(llm, ids(200), max_tokens=1)
    for turn in range(13):
        submit(llm, ids(64, turn + 1), max_tokens=1)
        step(llm)
    assert events[-1].completion
    finish(llm)


@pytest.mark.parametrize(("length", "reused"), [(1, 0), (64, 0), (65, 64), (128, 64), (200, 192)])
def test_reuse_restarts_on_a_page_boundary(llm, length, reused):
    assert [llm.generate(ids(length), max_tokens=1).cached_tokens for _ in range(2)] == [0, reused]


def test_the_next_turn_reuses_the_reply(llm):
    reply = llm.generate(ids(30), max_tokens=110, ignore_eos=True)
    assert llm.generate(ids(30) + reply.token_ids + ids(9), max_tokens=1).cached_tokens == 128


@pytest.mark.parametrize("model", ["llama", "mixed", "delta rule"])
@pytest.mark.parametrize("cached", [False, True])
def test_questions_that_arrive_together_share_their_document(make, model, cached):
    llm, document = make(model, step_tokens=100), ids(330)
    if cached:
        llm.generate(document, max_tokens=1)
    replies = llm.generate([document + ids(20, question) for question in range(1, 5)], max_tokens=2)
    assert [reply.cached_tokens for reply in replies] == [320 * cached, 320, 320, 320]


def test_sequences_that_share_a_document_run_together_in_the_room_of_one(make, llm):
    tight = make(kv="f16", kv_memory=pages(llm, 10 + 4))
    tight.generate([ids(640) + ids(9, question) for question in range(4)], max_tokens=20, ignore_eos=True)
    assert tight.stats().steps < 30


def test_salts_and_prefix_cache_turn_reuse_off(make, llm):
    salts = ("a", "b", None, "a")
    assert [llm.generate(ids(70), max_tokens=1, cache_salt=salt).cached_tokens for salt in salts] == [0, 0, 0, 64]
    cold = make(prefix_cache=False)
    assert [reply.cached_tokens for reply in cold.generate([ids(70)] * 2, max_tokens=1)] == [0, 0]
    assert cold.stats().kv_bytes == 0


def test_the_least_recently_used_prefix_goes_first(make, llm):
    tight = make(kv="f16", kv_memory=pages(llm, 6))
    reused = [tight.generate(ids(129, text), max_tokens=1).cached_tokens for text in (0, 1, 0, 2, 0, 1)]
    assert reused == [0, 0, 128, 0, 128, 64]


@bit_exact
def test_a_window_runs_far_past_its_memory_and_what_slid_out_is_recomputed(make):
    roomy = make("windowed")
    tight = make("windowed", kv_memory=pages(roomy, 3))
    for prompt, reused in ((ids(1500), 0), (ids(700), 0), (ids(700), 640)):
        reply = tight.generate(prompt, max_tokens=4, logprobs=0)
        assert reply.cached_tokens == reused
        assert reply.logprobs == roomy.generate(prompt, max_tokens=4, logprobs=0).logprobs


@pytest.mark.parametrize("model", ["llama", "delta rule"])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_cancelling_frees_the_pages_at_once(make, model, stage):
    llm = make(model, step_tokens=64)
    request, events = submit(llm, ids(200))
    step(llm, {"queued": 0, "prefill": 2, "decode": 6}[stage])
    heard = len(events)
    llm.engine.cancel(request)
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.kv_active_bytes) == (0, 0, 0)
    llm.generate([3], max_tokens=2)
    assert len(events) == heard == 3 * (stage == "decode")


@bit_exact
@pytest.mark.parametrize(
    ("model", "kv", "speculate"),
    [
        ("llama", "int8", None),
        ("mixed", "int4", "self"),
        ("windowed", "k8v4", "draft"),
        ("llama", "f16", "ngram"),
        ("delta rule", "int8", "self"),
        ("convolution", "f16", "draft"),
    ],
)
def test_random_traffic_under_a_tight_cap(make, folder, model, kv, speculate):
    """Nothing fails, every step stays under the cap with its books in order, and every reply is the usual one."""
    roomy, rng = make(model, kv=kv), random.Random(0)
    settings = {"kv": kv, "speculate": speculate, "draft_model": folder(model) if speculate == "draft" else None}
    llm = make(model, kv_memory=pages(make(model, **settings), 7), step_tokens=150, **settings)
    sent = []
    while len(sent) < 40 or not idle(llm):
        if len(sent) < 40 and (rng.random() < 0.1 or not llm.stats().running):
            prompt = ids(rng.choice([0, 64, 200]), rng.randrange(3)) + ids(rng.randint(1, 70), rng.randrange(9))
            options = {"max_tokens": rng.choice([0, 1, 30, 150]), "prompt_logprobs": rng.choice([None, None, 0])}
            sent.append((prompt, options, *submit(llm, prompt, **options)))
        step(llm)
        if rng.random() < 0.02:
            llm.engine.cancel(rng.choice(sent[-5:])[2])
        llm.engine.scheduler.check()
    finished = [(prompt, options, events[-1].completion) for prompt, options, _, events in sent if events]
    finished = [each for each in finished if each[2]]
    assert len(finished) > 20
    for prompt, options, reply in finished:
        expected = roomy.generate(prompt, ignore_eos=True, **options)
        assert (reply.token_ids, reply.prompt_logprobs) == (expected.token_ids, expected.prompt_logprobs)
