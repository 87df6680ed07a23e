from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.engine.text import Detokenizer
from tests.engine.helpers import Script, finish, submit


def run(pieces, stops=(), **options):
    """The text given out for each token and at the end, and whether a stop string was met."""
    detokenizer = Detokenizer(SimpleNamespace(token_bytes=pieces, special_ids=frozenset()), stops, **options)
    texts = [detokenizer.add(token) for token in range(len(pieces)) if not detokenizer.stopped]
    return [*texts, detokenizer.finish()], detokenizer.stopped


@st.composite
def tokenized(draw, alphabet):
    data = draw(st.text(alphabet, max_size=20)).encode()
    cuts = sorted(draw(st.sets(st.integers(0, len(data)))))
    return [data[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]  # the end may cut a character


@given(tokenized("a é中🙂") | st.lists(st.binary(max_size=3)))
def test_the_joined_stream_is_the_plain_text(pieces):
    assert "".join(run(pieces)[0]) == b"".join(pieces).decode(errors="replace")


@given(tokenized("ab中"), st.text("ab中", min_size=1, max_size=4))
def test_a_stop_string_cuts_exactly_and_nothing_leaks(pieces, stop):
    text, found, _ = b"".join(pieces).decode(errors="replace").partition(stop)
    texts, stopped = run(pieces, [stop])
    assert ("".join(texts), stopped) == (text, bool(found))


def test_only_what_may_become_a_stop_string_is_held_back():
    assert run([b"a<", b"/x", b"<<", b"/"], ["</s>", "zz"]) == (["a", "</x", "<", "", "</"], False)


def test_the_earliest_of_several_stop_strings_wins():
    assert run([b"a", b"bcd"], ["c", "abcd", "d"]) == (["", "", ""], True)


def test_only_the_first_space_of_a_text_of_its_own_is_dropped():
    assert run([b"", b" a", b" b"], strip_space=True)[0] == ["", "a", " b", ""]


@pytest.mark.parametrize(
    ("script", "options", "text", "reason"),
    [
        ("the 中文<|im_end|>", {}, "the 中文", "stop"),
        ("the 中文", {"max_tokens": -1}, "the 中\ufffd", "length"),
        ("the keeper wrote", {"stop": "eper w"}, "the ke", "stop"),
        ("the keeper<|im_end|>", {"stop": ["keepers"]}, "the keeper", "stop"),
        ("the keeper", {"stop": ["per"], "max_tokens": 0}, "the kee", "stop"),
        ("<think>a<|im_start|>b</think><|im_end|>", {}, "<think>ab</think>", "stop"),
    ],
)
def test_replies_end_where_they_should(llm, script, options, text, reason):
    tokens = llm.tokenizer.encode(script)
    max_tokens = len(tokens) + options.get("max_tokens", 9)
    _, chunks = submit(llm, [3], Script(tokens), stop=options.get("stop"), max_tokens=max_tokens, ignore_eos=False)
    finish(llm)
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].completion.text == text
    assert chunks[-1].finish_reason == reason
