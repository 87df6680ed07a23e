"""A child that is forked from a process with a live `LLM`."""

import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kvfold.cache import disk
from kvfold.cache.folder import list_namespaces
from kvfold.engine import chats
from kvfold.models import Decoder
from kvfold.models.text.vocabulary import FastVocabulary
from tests.engine.helpers import bit_exact, ids

pytestmark = [bit_exact, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]

OPTIONS = {"max_tokens": 9, "ignore_eos": True, "temperature": 1, "seed": 3}
PATIENCE = 120


def in_child(check):
    """The child ends as `multiprocessing` ends a pool's workers: with no clean-up."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@contextmanager
def caught_in(owner, name, work):
    """Another thread does the work, and for the length of the block is stopped in its first call of a function."""
    real, arrived, released = getattr(owner, name), threading.Event(), threading.Event()

    def stop(*args, **kwargs):
        if not arrived.is_set():
            arrived.set()
            released.wait()
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(owner, name, stop)
        result = thread.submit(work)
        try:
            assert arrived.wait(PATIENCE)
            yield result
        finally:
            released.set()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("model", ["llama", "delta rule"])
def test_a_fork_in_the_middle_of_another_threads_step(make, model, background):
    llm, expected = make(model), [make(model).generate(ids(150, seed), **OPTIONS).token_ids for seed in range(2)]
    if background:
        llm.engine.start()

    def check():
        assert llm.generate(ids(150), **OPTIONS).token_ids == expected[0]
        assert llm.stats().generated_tokens == OPTIONS["max_tokens"], "it went on with the other thread's request"
        llm.engine.scheduler.check()
        llm.close()

    with caught_in(Decoder, "logits", lambda: llm.generate(ids(150, 1), **OPTIONS)) as other:
        in_child(check)
    assert other.result().token_ids == expected[1]


@pytest.mark.parametrize(("owner", "name"), [(FastVocabulary, "token_bytes"), (chats, "GrammarCompiler")])
def test_a_fork_while_another_thread_prepares_the_first_request(llm, owner, name):
    def ask():
        llm.chat([{"role": "user", "content": "Hello"}], tools=[{"name": "now"}], max_tokens=2)

    with caught_in(owner, name, ask):
        in_child(ask)


def test_the_forking_threads_own_stream_goes_on_in_both(llm):
    expected = llm.generate(ids(70), **OPTIONS).token_ids
    stream = llm.stream(ids(70), **OPTIONS)
    first = next(stream).token_ids

    def check():
        assert first + [token for chunk in stream for token in chunk.token_ids] == expected

    in_child(check)
    check()


def test_a_childs_pages_reach_the_disk_even_if_the_parent_was_writing(make, tmp_path):
    llm = make(kv_dir=tmp_path)
    with caught_in(disk, "host_copy", lambda: llm.generate(ids(70), max_tokens=1)):
        in_child(lambda: llm.generate(ids(200, 1), max_tokens=1))
    llm.close()
    assert list_namespaces(tmp_path)[0].pages == 1 + 3
    assert make(kv_dir=tmp_path).generate(ids(200, 1), max_tokens=1).cached_tokens == 192
