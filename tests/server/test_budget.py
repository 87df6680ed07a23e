"""The arithmetic and the names behind a server of several models."""

import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kvfold import KvfoldError
from kvfold.server import names
from kvfold.server.budget import Claim, fit_together, share_out
from kvfold.server.options import duration

SIZES = st.integers(0, 100)
CLAIMS = st.builds(lambda fixed, least, more: Claim(fixed, least, least + more), SIZES, SIZES, SIZES)


@given(st.lists(st.tuples(CLAIMS, st.booleans()), max_size=6), st.integers(0, 900))
def test_a_sharing_fits_and_unloads_only_the_oldest_idle_models_that_it_must(models, memory):
    claims = {number: claim for number, (claim, _) in enumerate(models)}
    busy = [number for number, (_, is_busy) in enumerate(models) if is_busy]
    assume(fit_together([claims[each] for each in busy], memory))
    caches = share_out(claims, busy, memory)
    assert sum(claims[each].fixed + cache for each, cache in caches.items()) <= memory
    assert all(claims[each].least * (each in busy) <= cache <= claims[each].most for each, cache in caches.items())
    gone = [each for each in claims if each not in caches]
    assert gone == [each for each in claims if each not in busy][: len(gone)]
    needed = sum(claims[each].fixed + claims[each].least * (each in busy) for each in [*caches, *gone[-1:]])
    assert not gone or needed > memory


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), (1.5, 1.5), ("30", 30), ("1h30m", 5400), (".5s", 0.5), ("250ms", 0.25), ("-1s", math.inf), (-1, math.inf)],
)
def test_durations(given, seconds):
    assert duration(given) == seconds


@pytest.mark.parametrize("given", ["", "5 m", "1d", "m", "nan", True, None, [5], math.nan])
def test_what_is_no_duration(given):
    with pytest.raises(ValueError, match="1h30m"):
        duration(given)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("me/model", "me/model"),
        ("me/model:Q4_K_M", "me/model:Q4_K_M"),
        ("ollama:qwen3:8b", "qwen3:8b"),
        ("/models/Big-Q4_0-00001-of-00002.gguf", "Big-Q4_0"),
        ("~/models/Big/Q4_K_M.gguf", "Big:Q4_K_M"),
        ("./models/big/", "big"),
        (f"/hub/models--me--pinned/snapshots/{'c' * 40}", "me/pinned@ccccccc"),
        ("coder:7b=/models/a=b.gguf", "coder:7b"),
    ],
)
def test_a_name_is_short_and_never_a_path(given, name):
    assert list(names.named_models([given])) == [name]


def test_two_models_with_one_name():
    with pytest.raises(KvfoldError, match="two models have the name"):
        names.named_models(["/a/model.gguf", "/b/Model.gguf"])


def test_an_owner_may_be_left_out_if_that_leaves_no_doubt():
    known = ["me/a", "me/b", "you/b"]
    assert [names.closest(name, known) for name in ("A:latest", "b", "e/a")] == ["me/a", None, None]
