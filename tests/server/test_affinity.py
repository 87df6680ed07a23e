import json

from kvfold.server.apis import ChatRequest, CompletionRequest
from kvfold.server.options import ServerOptions
from kvfold.server.replicas import affinity
from kvfold.server.replicas.affinity import Affinity, prefix_marks


def chat(*texts, **fields):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return prefix_marks(ChatRequest.parse(json.dumps({"messages": messages, **fields}).encode()).job(ServerOptions()))


def plain(prompt):
    return prefix_marks(CompletionRequest.parse(json.dumps({"prompt": prompt}).encode()).job(ServerOptions()))


def test_marks_agree_as_far_as_prompts_do():
    assert chat("hi", "hello", "more")[:1] == chat("hi")
    assert chat("a" * 600 + "x")[:2] == chat("a" * 600 + "y")[:2]
    assert not {*chat("x" + "a" * 600)} & {*chat("y" + "a" * 600)}
    assert not {*chat("hi")} & {*chat("hi", cache_salt="tenant")}
    assert plain([*range(130)]) == plain([*range(200)])[:2]
    assert plain("a" * 300) == plain("a" * 600)[:1]


def test_a_prefix_goes_to_its_holder_until_that_is_overloaded():
    index = Affinity()
    index.record(chat("one"), "a")
    index.record(chat("two"), "b")
    assert index.rank(chat("two", "reply", "next"), {"a": 0, "b": 3}) == ["b", "a"]
    assert index.rank(chat("two", "reply", "next"), {"a": 0, "b": 4}) == ["a", "b"]
    assert index.rank(chat("two", "reply", "next"), {"a": 10, "b": 20}) == ["b", "a"]
    assert index.rank(chat("three"), {"a": 2, "b": 1}) == ["b", "a"]


def test_memory_is_bounded_and_dies_with_the_replica(monkeypatch):
    monkeypatch.setattr(affinity, "MARKS_KEPT", 4)
    index = Affinity()
    for marks in ([1, 2], [3, 4], [5, 6, 7]):
        index.record(marks, "a")
    busier = {"a": 1, "b": 0}
    assert [index.rank(marks, busier)[0] for marks in ([1, 2], [3, 4], [5])] == ["b", "a", "a"]
    index.keep_only({"b"})
    assert index.rank([5], busier)[0] == "b"
