"""Threads, cancellation, Ctrl-C and errors in the middle of a step."""

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvfold
from kvfold import KvfoldError
from kvfold.models import Decoder
from tests.engine.helpers import Script, bit_exact, finish, ids, pages, step, submit

OPTIONS = {"max_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 3}


def test_a_lone_caller_uses_no_other_thread(llm):
    threads = set(threading.enumerate())
    for _ in llm.stream(ids(100), max_tokens=3):
        assert set(threading.enumerate()) <= threads


@bit_exact
@pytest.mark.parametrize("background", [False, True])
def test_many_threads_get_the_replies_that_they_would_alone(make, llm, background):
    prompts = [ids(70) + ids(10 * index + 1, index) for index in range(24)]
    shared = make(kv_memory=pages(llm, 8))
    if background:
        shared.engine.start()

    def ask(index):
        if index % 3 == 0:
            next(shared.stream(prompts[index], **OPTIONS))  # and leave
            return [token for chunk in shared.stream(prompts[index], **OPTIONS) for token in chunk.token_ids]
        return shared.generate(prompts[index], **OPTIONS).token_ids

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(24)))
    shared.close()
    assert replies == [llm.generate(prompt, **OPTIONS).token_ids for prompt in prompts]


@bit_exact
def test_a_paused_stream_holds_nobody_up(llm):
    stream = llm.stream(ids(5), **OPTIONS)
    tokens = next(stream).token_ids
    expected = llm.generate(ids(5), **OPTIONS).token_ids
    assert tokens + [token for chunk in stream for token in chunk.token_ids] == expected


def test_a_dropped_stream_is_cancelled(llm):
    stream = llm.stream(ids(5), ignore_eos=True)
    next(stream)
    assert llm.stats().running == 1
    del stream
    assert llm.stats().running == 0


def test_the_background_thread_serves_listeners_until_close(llm):
    engine, events = llm.engine, queue.Queue()
    before = set(threading.enumerate())
    engine.start()
    (thread,) = set(threading.enumerate()) - before
    engine.submit([engine.request([3], {"max_tokens": 1}, listener=events.put)])
    assert events.get(timeout=120).completion
    llm.close()
    thread.join(120)
    assert not thread.is_alive()
    with pytest.raises(KvfoldError, match="closed"):
        engine.submit([])


def test_close_fails_unfinished_requests(llm):
    stream = llm.stream(ids(5), ignore_eos=True)
    next(stream)
    llm.close()
    with pytest.raises(KvfoldError, match="closed"):
        next(stream)


def test_a_request_cancelled_during_a_step_is_gone_when_it_ends(llm):
    victim, events = submit(llm, ids(5))
    step(llm)
    llm.engine.submit([llm.engine.request([3], {"max_tokens": 1}, listener=lambda _: llm.engine.cancel(victim))])
    step(llm)
    assert (len(events), llm.stats().running, llm.stats().steps) == (2, 0, 2)


@pytest.mark.parametrize("method", ["allowed", "accept"])
def test_a_failing_constraint_ends_its_own_request_only(llm, method):
    def fail(*_):
        raise KvfoldError("no way on")

    script = Script([5])
    setattr(script, method, fail)
    (_, failing), (_, other) = submit(llm, [3], script), submit(llm, [4], max_tokens=3)
    finish(llm)
    assert [str(event) for event in failing] == ["no way on"]
    assert len(other[-1].completion.token_ids) == 3


def test_a_failing_listener_drops_its_own_request_only(llm):
    llm.engine.submit([llm.engine.request([3], {}, listener=lambda _: 1 / 0)])
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert llm.generate([4], max_tokens=3, ignore_eos=True).finish_reason == "length"


def test_an_error_in_a_step_reaches_its_callers_and_the_engine_goes_on(llm, monkeypatch):
    def fail(*_):
        raise MemoryError("out of scratch")

    expected = llm.generate(ids(70), **OPTIONS).token_ids
    _, events = submit(llm, ids(9))
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "forward", fail)
        with pytest.raises(MemoryError, match="out of scratch"):
            llm.generate(ids(200, 1))
    assert isinstance(events[-1], MemoryError)
    assert llm.generate(ids(200, 1), max_tokens=1).cached_tokens == 0
    assert llm.generate(ids(70), **OPTIONS).token_ids[:3] == expected[:3]


def test_calling_back_into_the_llm_is_an_error_not_a_deadlock(make):
    llm = make(step_tokens=8, progress=lambda stage, *_: stage == "prefill" and llm.generate([3]))
    with pytest.raises(KvfoldError, match="own progress callback"):
        llm.generate(ids(20))


class Interrupter:
    """Raises KeyboardInterrupt where Python could: at the n-th call of or return from a function of kvfold's."""

    source = str(Path(kvfold.__file__).parent)

    def __init__(self, at):
        self.left = at

    def __call__(self, frame, event, _):
        code = frame.f_code  # a generator is also "called" as it is thrown away, and there exceptions are ignored
        if event in ("call", "c_return") and code.co_filename.startswith(self.source) and code.co_name != "<genexpr>":
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt


@bit_exact
@pytest.mark.usefixtures("clock")  # so that the same drafts, and with them the same points, come on any machine
@pytest.mark.parametrize(("model", "speculate"), [("llama", None), ("llama", "self"), ("convolution", "self")])
def test_ctrl_c_at_any_point_leaves_the_engine_and_other_requests_sound(make, tmp_path, model, speculate):
    llm = make(model)
    options, prompts = {**OPTIONS, "max_tokens": 8}, [ids(125), ids(60, 1), ids(190, 2)]
    expected = [reply.token_ids for reply in llm.generate(prompts, **options)]
    tight = make(model, kv_memory=pages(llm, 6), kv_dir=tmp_path, step_tokens=100, speculate=speculate)
    at, lost = 0, 0
    while True:
        at += 43
        salted = {**options, "cache_salt": str(at)}
        _, bystander = submit(tight, prompts[1], **salted)
        try:
            sys.setprofile(Interrupter(at))
            tight.generate(prompts[::2], **salted)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            finish(tight)
        tight.engine.scheduler.check()
        assert [reply.token_ids for reply in tight.generate(prompts[::2], **salted)] == expected[::2]
        if isinstance(bystander[-1], KvfoldError):  # the interruption came as its own token was being added
            lost += 1
        else:
            assert [token for chunk in bystander for token in chunk.token_ids] == expected[1]
    assert at > 1000
    assert lost < at / 43 / 10
