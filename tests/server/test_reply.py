import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.server.reply import ReplyParser


def parse(parts, *, thinking=False, calls="anywhere"):
    """(reasoning, content, [[name, arguments]])"""
    parser = ReplyParser(thinking=thinking, calls=calls)
    pieces = [piece for part in parts for piece in parser.feed(part)] + parser.feed("", last=True)
    found = []
    for piece in pieces:
        if piece.kind == "call":
            found.append([piece.text, ""])
        elif piece.kind == "arguments":
            found[-1][1] += piece.text
    reasoning, content = ("".join(p.text for p in pieces if p.kind == kind) for kind in ("reasoning", "content"))
    return reasoning, content, found


def call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


NESTED = json.dumps({"a": {"b": [1, {"c": '}\\"</tool_call>'}]}, "é": "{"}, ensure_ascii=False)
PLAIN = call('{"name": "f", "arguments": {}}')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  a < b <tool and\n\n", ("", "  a < b <tool and\n\n", [])),
        ("<thin", ("", "<thin", [])),
        ("<think>\nwhy\n\nnot\n</think>\n\nyes", ("why\n\nnot", "yes", [])),
        ("<think>cut short </thi", ("cut short </thi", "", [])),
        ("write <think> tags", ("", "write <think> tags", [])),
        (f"<think>{PLAIN}</think>no", (PLAIN, "no", [])),
        (PLAIN, ("", "", [["f", "{}"]])),
        (call('{"name": "f"}'), ("", "", [["f", "{}"]])),
        (call('{"name": "f", "arguments": null}'), ("", "", [["f", "{}"]])),
        (call(f'{{"name": "f", "arguments": {NESTED}}}'), ("", "", [["f", NESTED]])),
        (call('{"arguments": {"x":1}, "name": "f"}'), ("", "", [["f", '{"x": 1}']])),
        (call('{"name": "f", "arguments": "{\\"x\\": 1}"}'), ("", "", [["f", '{"x": 1}']])),
        (f"Let me see.\n{PLAIN}\n{PLAIN}\n", ("", "Let me see.", [["f", "{}"], ["f", "{}"]])),
        ('<tool_call>{"name": "f", "arguments": {}}', ("", "", [["f", "{}"]])),
        ('<tool_call>{"name": "f", "arguments": {"x": "cu', ("", "", [["f", '{"x": "cu']])),
        (call("not JSON") + " so", ("", call("not JSON") + " so", [])),
        (call('{"name": 3}'), ("", call('{"name": 3}'), [])),
    ],
)
def test_whole_or_by_character(text, expected):
    assert parse([text]) == parse(text) == expected


def test_a_thought_that_the_prompt_opened():
    assert parse("why\n</think>\nyes", thinking=True) == ("why", "yes", [])


def test_a_tag_is_text_without_tools_and_inside_json():
    assert parse(PLAIN, calls="nowhere") == ("", PLAIN, [])
    assert parse(json.dumps([PLAIN]), calls="first") == ("", json.dumps([PLAIN]), [])
    assert parse(f"{PLAIN}\n{PLAIN}", calls="first")[2] == [["f", "{}"]] * 2


def test_arguments_are_streamed_before_the_call_ends():
    pieces = ReplyParser(thinking=False, calls="anywhere").feed('<tool_call>\n{"name": "f", "arguments": {"x": "lo')
    assert [piece.text for piece in pieces] == ["f", '{"x": "lo']


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"', ', "arguments": ', PLAIN),
    *'{}"\\< \na',
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.booleans(), st.sampled_from(["first", "anywhere"]))
def test_where_the_text_is_cut_does_not_matter(fragments, thinking, calls):
    text = "".join(fragments)
    whole, by_fragment, by_character = (
        parse(parts, thinking=thinking, calls=calls) for parts in ([text], fragments, text)
    )
    assert whole == by_fragment == by_character
