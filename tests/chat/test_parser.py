import json

import pytest

from kvfold.chat.forms import FORMS
from kvfold.chat.parser import ReplyParser
from tests.chat.replies import parse, tool

TYPED = {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "l": {"type": "array"}}
TOOLS = [tool("f", {"properties": TYPED}), tool("g")]


def call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


NESTED = json.dumps({"a": {"b": [1, {"c": '}\\"</tool_call>'}]}, "é": "{"}, ensure_ascii=False)
OBJECT = '{"name": "f", "arguments": {}}'
PLAIN = call(OBJECT)
CALLED = ("", "", [["f", "{}"]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  a < b <tool and\n\n", ("", "  a < b <tool and\n\n", [])),
        ("<thin", ("", "<thin", [])),
        ("<think>\nwhy\n\nnot\n</think>\n\nyes", ("why\n\nnot", "yes", [])),
        ("<think>cut short </thi", ("cut short </thi", "", [])),
        ("write <think> tags", ("", "write <think> tags", [])),
        (f"<think>{PLAIN}</think>no", (PLAIN, "no", [])),
        (PLAIN, CALLED),
        (call('{"name": "f"}'), CALLED),
        (call(f'{{"name": "f", "arguments": {NESTED}}}'), ("", "", [["f", NESTED]])),
        (call(f'{{"arguments": {NESTED}, "name": "f"}}'), ("", "", [["f", NESTED]])),
        (call('{"arguments": {"x":1}, "name": "f"}'), ("", "", [["f", '{"x": 1}']])),
        (f"Let me see.\n{PLAIN}\n{PLAIN}\n", ("", "Let me see.", [["f", "{}"], ["f", "{}"]])),
        (f"<tool_call>{OBJECT}", CALLED),
        ('<tool_call>{"name": "f", "arguments": {"x": "cu', ("", "", [["f", '{"x": "cu', "cut short"]])),
        ('<tool_call>\n{"na', ("", "", [])),
        # An offered tool in the wrong tag, or in none.
        (f"<tools>\n{OBJECT}\n</tools>", CALLED),
        (f"<function_call>[{OBJECT}]</function_call>", CALLED),
        (f"```json\n{OBJECT}\n```", CALLED),
        (f"{OBJECT}\n</tool_call>", CALLED),
        (f"So:\n{OBJECT}", ("", "So:", [["f", "{}"]])),
        ('{"name": "Ann", "arguments": 2}', ("", '{"name": "Ann", "arguments": 2}', [])),
    ],
)
def test_whole_or_by_character(text, expected):
    assert parse([text], TOOLS) == parse(text, TOOLS) == expected


ARGUMENTS = '{"s": "  a\\n 1 ", "n": 2, "b": true, "l": ["x"]}'
DEEPSEEK = "<|tool▁calls▁begin|><|tool▁call▁begin|>{}<|tool▁call▁end|><|tool▁calls▁end|>"
WRITTEN = {
    "hermes": call(f'{{"name": "f", "arguments": {ARGUMENTS}}}'),
    "plain": f'<tool_call>[\n  {{"name": "f", "arguments": {ARGUMENTS}}}\n]</tool_call>',
    "qwen3_coder": call(
        "<function=f>\n<parameter=s>\n  a\n 1 \n</parameter>\n<parameter=n>\n2\n</parameter>\n"
        '<parameter=b>\nTrue\n</parameter>\n<parameter=l>\n["x"]\n</parameter>\n</function>'
    ),
    "gemma4": '<|tool_call>call:f{s:<|"|>  a\n 1 <|"|>,n:2,b:true,l:[<|"|>x<|"|>]}<tool_call|>',
    "harmony": f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}",
    "llama3": f'<|python_tag|>{{"name": "f", "parameters": {ARGUMENTS}}}',
    "mistral": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
    "mistral_list": f'[TOOL_CALLS][{{"name": "f", "arguments": {ARGUMENTS}, "id": "a1B2c3D4e"}}]',
    "glm4.7": "<tool_call>f<arg_key>s</arg_key><arg_value>  a\n 1 </arg_value><arg_key>n</arg_key><arg_value>2"
    '</arg_value><arg_key>b</arg_key><arg_value>true</arg_value><arg_key>l</arg_key><arg_value>["x"]</arg_value>'
    "</tool_call>",
    "lfm2": """<|tool_call_start|>[f(s="  a\\n 1 ", n=2, b=True, l=['x'])]<|tool_call_end|>""",
    "deepseek_v3": DEEPSEEK.format(f"function<|tool▁sep|>f\n```json\n{ARGUMENTS}\n```").replace("|", "\uff5c"),
    "deepseek_v3.1": DEEPSEEK.format(f"f<|tool▁sep|>{ARGUMENTS}").replace("|", "\uff5c"),
}
WRITTEN["glm4.5"] = WRITTEN["glm4.7"].replace("<arg_", "\n<arg_").replace("</tool_call>", "\n</tool_call>")


@pytest.mark.parametrize("form", FORMS)
def test_a_call_as_each_kind_of_model_writes_it(form):
    assert parse(WRITTEN[form], TOOLS, form) == ("", "", [["f", ARGUMENTS]])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("gemma4", "<|channel>thought\nwhy\n<channel|>yes"),
        ("harmony", "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>yes"),
    ],
)
def test_thoughts_in_channels(form, text):
    assert parse(text, form=form) == parse(text, TOOLS, form) == ("why", "yes", [])


def test_a_bare_value_takes_its_type_from_the_schema():
    text = "<function=f>\n<parameter=s>\n2\n</parameter>\n<parameter=n>\n2\n</parameter>\n</function>"
    assert parse(text, TOOLS, "qwen3_coder")[2] == [["f", '{"s": "2", "n": 2}']]


def test_a_thought_that_the_prompt_opened():
    assert parse("why\n</think>\nyes", thinking=True) == ("why", "yes", [])


def test_a_closing_tag_before_the_answer_is_not_part_of_it():
    assert parse("</think>\nyes") == parse(list("</think>\nyes"), TOOLS) == ("", "yes", [])
    assert parse("<think>why\n</think>\n\n</think>\nyes") == ("why", "yes", [])
    assert parse("Write </think> last.") == ("", "Write </think> last.", [])


def test_a_tag_is_text_without_tools_and_inside_json():
    assert parse(PLAIN) == ("", PLAIN, [])
    assert parse(json.dumps([PLAIN]), TOOLS, in_json=True) == ("", json.dumps([PLAIN]), [])
    assert parse(f"{PLAIN}\n{PLAIN}", TOOLS, in_json=True)[2] == [["f", "{}"]] * 2


def test_arguments_are_streamed_before_the_call_ends():
    pieces = ReplyParser(FORMS["hermes"], TOOLS).feed('<tool_call>\n{"name": "f", "arguments": {"x": "long')
    assert "".join(piece.text for piece in pieces).startswith('f{"x": "lon')


@pytest.mark.parametrize("form", [name for name, form in FORMS.items() if form.blocks[0].open])
def test_a_call_that_ends_an_open_thought_is_a_call(form):
    thought, written = FORMS[form].thought, FORMS[form].blocks[0].write([("f", {"n": 1})])
    for text, expected in [
        (f"Not {written} but\n{written}\n", (f"Not {written} but", "", [["f", '{"n": 1}']])),
        (f"So {written}{thought.close}No.", (f"So {written}", "No.", [])),
        (f"So {written} or not", (f"So {written} or not", "", [])),
    ]:
        assert parse([thought.open + text], TOOLS, form) == parse(text, TOOLS, form, thinking=True) == expected


@pytest.mark.parametrize(
    "text", [call('{"name": "h"}'), call('{"name": "f", "arguments": {"n": "1"}}'), PLAIN[:-16], f"{PLAIN}\n{PLAIN}"]
)
def test_a_call_that_the_grammar_would_refuse_stays_thought(text):
    assert parse(text, TOOLS, thinking=True, parallel=False) == (text, "", [])


def test_the_parser_says_where_a_thought_stands():
    parser = ReplyParser(FORMS["hermes"], TOOLS)
    for text, state in [
        ("", (False, False)),
        ("<think>", (True, False)),
        (f"So {PLAIN}", (True, True)),
        ("\n", (True, True)),
        ("no", (True, False)),
        ('<tool_call>{"name": "f", "arguments": {"s": "', (True, False)),
        ("</think>", (False, False)),
    ]:
        parser.feed(text)
        assert (parser.thinking, parser.called_in_thought) == state, text


def test_a_thought_streams_on_after_it_mentions_a_call():
    pieces = ReplyParser(FORMS["hermes"], TOOLS, thinking=True).feed(f"Use <tool_call> as in {PLAIN} and so on")
    assert "".join(piece.text for piece in pieces) == f"Use <tool_call> as in {PLAIN} and so on"
