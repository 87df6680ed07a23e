import json
import socket
from pathlib import Path

import pydantic
import pytest

from kvfold.chat.forms import FORMS
from kvfold.errors import SchemaError
from tests.chat.replies import EOS, TOKENS, accepts, check, compiled, parse, tool

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


TOOLS = [tool("count", COUNT), tool("now")]
ONE, TWO = call("count", {"n": 1}), call("now", {})


def test_json():
    check(compiled(schema={"type": "object"}), ["{}", '{"a": [1, "é"]}'], ["[]", "a", "{", "{} "])
    check(compiled(schema=COUNT), ['{"n": -3}'], ["{}", '{"n": "3"}', '{"n": 1, "m": 2}'])


def test_a_required_call():
    bad = ["", "prose", f"prose {ONE}", call("count", {}), call("other", {}), call("now", {"n": 1})]
    check(compiled(tools=TOOLS, must_call=True), [ONE, TWO, f"{ONE}\n{TWO}"], bad)
    check(compiled(tools=TOOLS, must_call=True, parallel=False), [ONE], [f"{ONE}\n{TWO}"])
    check(compiled(tools=TOOLS, must_call=True, chosen={"now"}), [TWO], [ONE])


def test_a_call_is_optional_but_valid_once_it_has_begun():
    assert compiled() is None
    good = ["", "prose\n<tool", f"so\n{ONE}\n{ONE}\ndone", '{"name": "count", "arguments": {"n": 1}}']
    bad = [call("count", {}), call("other", {}), "a <tool_call> b", '```json\n{"name": "count", "arguments": {}}']
    check(compiled(tools=TOOLS), good, bad)
    check(compiled(tools=TOOLS, parallel=False), ["prose", f"so {ONE}"], [f"{ONE}\n{TWO}"])
    check(compiled(tools=TOOLS, chosen={"now"}), ["prose", TWO], [ONE])
    check(compiled(tools=TOOLS, schema=COUNT), [ONE, '{"n": 1}'], ["prose"])


@pytest.mark.parametrize(
    "fields", [{"tools": [tool("count", COUNT, strict=True)]}, {"tools": TOOLS, "parallel": False}]
)
def test_no_grammar_applies_inside_a_thought(fields):
    thought = f"I could write <tool_call> or {ONE} here</think>"
    check(compiled(**fields), [f"<think>{thought}No.", f"<think>{thought}\n{ONE}"], [f"<think>{thought}<tool_call>?"])
    check(compiled(thinking=True, **fields), [f"{thought}No.", f"{thought}\n{ONE}"], [f"{thought}<tool_call>?"])


def test_arguments_come_in_any_order_but_once():
    search = {"properties": {"query": {"type": "string"}, "page": {}, "size": {}}, "required": ["query"]}
    good = [call("f", {"query": "a", "size": 5, "page": 2}), call("f", {"size": 5, "query": "a"})]
    bad = [call("f", {"size": 5}), good[0].replace("page", "size")]
    check(compiled(tools=[tool("f", search)], must_call=True), good, bad)


def test_a_tool_takes_only_the_arguments_that_it_lists_unless_it_says_otherwise():
    def takes_others(**parameters):
        constraint = compiled(tools=[tool("f", {"type": "object", **parameters})], must_call=True)
        return accepts(constraint, call("f", {"other": 1}))

    listed = {"n": {"type": "integer"}}
    assert not takes_others(properties={})
    assert not takes_others(properties=listed)
    assert takes_others()
    assert takes_others(properties=listed, additionalProperties=True)
    assert takes_others(properties=listed, required=["other"])
    assert takes_others(properties=listed, allOf=[{"properties": {"other": {}}}])


def test_a_thought_may_come_first():
    fields = {"schema": {"type": "object"}}
    check(compiled(may_think=True, **fields), ["{}", "<think>\na {\n</think>\n\n{}"], ["<think>a</think>b"])
    check(compiled(thinking=True, **fields), ["a</think>{}"], ["{}"])
    check(compiled(**fields), [], ["<think>a</think>{}"])


def test_each_tool_has_its_own_definitions():
    def boxed(kind):
        return {"properties": {"x": {"$ref": "#/$defs/X"}}, "required": ["x"], "$defs": {"X": {"type": kind}}}

    constraint = compiled(tools=[tool("a", boxed("string")), tool("b", boxed("integer"))], must_call=True)
    check(constraint, [call("a", {"x": "1"}), call("b", {"x": 1})], [call("a", {"x": 1}), call("b", {"x": "1"})])


def test_forced_text_survives_a_tokenizer_that_adds_a_space():
    constraint = compiled(schema={"const": {"a": "é"}}, encode=lambda text: list(f" {text}".encode()))
    text = b""
    while (token := int(constraint.allowed().argmax())) not in EOS:
        constraint.accept(token)
        text += TOKENS[token]
    assert json.loads(text) == {"a": "é"}


@pytest.mark.parametrize(
    ("keyword", "member", "value"),
    [
        ("pattern", {"type": "string", "pattern": "^(?!x).*$"}, "a"),
        ("pattern", {"type": "string", "pattern": r"\bword\b"}, "a word"),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}, {"b": 1}),
        ("not", {"type": "string", "not": {"const": "x"}}, "a"),
        ("format", pydantic.TypeAdapter(Path).json_schema(), "a/b"),
        ("format", pydantic.TypeAdapter(bytes).json_schema(), "ab"),
        ("uniqueItems", pydantic.TypeAdapter(set[str]).json_schema(), ["a"]),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named_in_a_warning_or_if_strict_in_an_error(keyword, member, value):
    schema = {"type": "object", "properties": {"a": member}, "required": ["a"]}
    with pytest.warns(UserWarning, match=f"answers.*'{keyword}'"):
        check(compiled(schema=schema), [json.dumps({"a": value})], ['{"a": 1}', "{}"])
    for form in ("hermes", "gemma4"):
        good, *bad = (FORMS[form].blocks[0].write([("f", each)]) for each in ({"a": value}, {"a": 1}, {}))
        with pytest.warns(UserWarning, match=f"tool 'f'.*'{keyword}'"):
            check(compiled(form, tools=[tool("f", schema)], must_call=True), [good], bad)
    with pytest.raises(SchemaError, match=f"tool 'f'.*'{keyword}'"):
        compiled(tools=[tool("f", schema, strict=True)])
    with pytest.raises(SchemaError, match=f"'{keyword}'"):
        compiled(schema=schema | {"x-guidance": {"lenient": True}}, strict=True)


def test_a_thousand_optional_properties():
    wide = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(1000)}}
    good, bad = {"p3": 1, "p999": 2}, {"p999": "2"}
    check(compiled(schema=wide), [json.dumps(good)], [json.dumps(bad)])
    check(compiled(tools=[tool("f", wide, strict=True)]), [call("f", good)], [call("f", bad)])


BAD_SCHEMAS = [
    {"type": "nonsense"},
    {"type": "string", "pattern": "("},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"$ref": "#/nowhere"},
    {"$ref": "#"},
    {"anyOf": {}},
    {"enum": ["\ud83d"]},
    {"prefixItems": [True] * 20_000},
    {"allOf": [{"anyOf": [{"minimum": index}, {"maximum": index}]} for index in range(40)]},
    {"properties": {str(key): {} for key in range(1025)}},
]


@pytest.mark.parametrize("schema", BAD_SCHEMAS)
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(SchemaError, match="schema"):
        compiled(schema=schema, strict=True)


def test_a_tool_with_a_broken_schema_takes_any_object_and_says_so():
    with pytest.warns(UserWarning, match="'broken' are not held"):
        constraint = compiled(tools=[tool("broken", {"properties": {"a": {"type": "nonsense"}}, "required": ["a"]})])
    check(constraint, [call("broken", {"a": 1})], [call("broken", [])])


@pytest.mark.parametrize("link", [lambda to: to, lambda to: {"anyOf": [to]}, lambda to: {"allOf": [to, to]}])
def test_a_chain_of_references_cannot_overflow_the_stack(link):
    def chain(length, nesting):
        links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
        for _ in range(nesting):
            links = {name: {"items": to} for name, to in links.items()}
        links = {name: link(to) for name, to in links.items()} | {str(length): {"type": "integer"}}
        return {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": links}

    assert accepts(compiled(schema=chain(200, 0)), '{"a": 1}')
    assert accepts(compiled(tools=[tool("f", chain(200, 0))], must_call=True), call("f", {"a": 1}))
    with pytest.raises(SchemaError, match="levels deep"):
        compiled(schema=chain(200, 3))


def test_cycles_of_references_that_multiply_are_refused():
    def cycle(name, length):
        links = ({"$ref": f"#/$defs/{name}{(index + 1) % length}"} for index in range(length))
        return {f"{name}{index}": {"type": "array", "items": link} for index, link in enumerate(links)}

    schema = {"allOf": [{"$ref": "#/$defs/a0"}, {"$ref": "#/$defs/b0"}], "$defs": cycle("a", 61) | cycle("b", 67)}
    with pytest.raises(SchemaError, match="levels deep"):
        compiled(schema=schema)


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"properties": {"a": {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}}}
        for fields in ({"schema": schema, "strict": True}, {"tools": [tool("f", schema, strict=True)]}):
            with pytest.raises(SchemaError, match="never fetched"):
                compiled(**fields)
        with pytest.warns(UserWarning, match="never fetched"):
            assert accepts(compiled(tools=[tool("f", schema)]), call("f", {"a": 1}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_answer_has_only_the_keys_that_its_schema_lists_and_in_their_order():
    inner = {"allOf": [{"properties": {"x": {}}}, {"properties": {"y": {}}}]}
    schema = {"type": "object", "properties": {"a": {}, "b": inner, "c": {}}, "required": ["b"]}
    good = ['{"b": {}}', '{"a": 1, "b": {"x": 1, "y": 2}, "c": {"free": 1}}']
    check(compiled(schema=schema), good, ['{"b": {}, "d": 1}', '{"b": {"z": 1}}', '{"b": {}, "a": 1}', '{"a": 1}'])
    check(compiled(schema=schema | {"additionalProperties": True}), ['{"b": {}, "d": 1, "e": 2}'], [])


@pytest.mark.parametrize("form", ["hermes", "qwen3_coder"])
def test_512_tools_with_no_choice(form):
    def schema(index):
        return {"properties": {f"n{index}": {"type": "integer"}, "s": {"type": "string"}}, "required": [f"n{index}"]}

    write = FORMS[form].blocks[0].write
    good = ["prose", write([("f511", {"s": "a", "n511": 1})]), '{"name": "f51", "arguments": {"n51": 1}}']
    bad = [write([("f511", {"n51": 1})]), '{"name": "f51", "arguments": {"n511": 1}}']
    check(compiled(form, tools=[tool(f"f{index}", schema(index)) for index in range(512)]), good, bad)


def test_json_that_names_no_tool_is_free_text_in_which_a_call_may_begin():
    good = ['{"name": "', '{"name": "counter", "arguments": 1}', f'{{"name": "{ONE}', '{"name": "<think><']
    bad = [
        '{"name": "<tool_call>?',
        '{"name": "a"}\n{"name": "count", "arguments": {}}',
        '{"name": "<think><tool_call>?',
    ]
    check(compiled(tools=TOOLS), good, bad)


@pytest.mark.parametrize("thought", ["", "a </thi", "<tool_call>", ONE[:30], ONE])
def test_a_thought_can_be_closed_or_ended_anywhere(thought):
    check(compiled(tools=TOOLS), [f"<think>{thought}", f"<think>{thought}</think>{ONE}"], [])
    check(compiled(tools=TOOLS, must_call=True, thinking=True), [f"{thought}</think>{ONE}"], [])


TWO_STRINGS = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}, "n": {"type": "integer"}}}
XML = "<p>\n  <parameter>1</parameter>\n  <parameter>2</parameter> b\n</p>"


@pytest.mark.parametrize(
    ("members", "arguments"),
    [
        ("<parameter=a>\nx</parameter>\n<parameter=b>\ny</parameter>\n", {"a": "x", "b": "y"}),
        ("<parameter=n>\n1</parameter><parameter=a>\nx</parameter>", {"n": 1, "a": "x"}),
        ("<parameter=a>\n</parameter>\n<parameter=b>\ny\n\n</parameter>\n", {"a": "", "b": "y\n"}),
        ("<parameter=b>\ny\n</parameter>\n<parameter=a>\nx\n", {"b": "y", "a": "x"}),
        ("<parameter=a>\n</function> x", {"a": "</function> x"}),
        ("<parameter=a>\nx\n</parameter>\n<parameter=n>\n12\n", {"a": "x", "n": 12}),
        (f"<parameter=a>\n{XML}\n</parameter>\n", {"a": XML}),
    ],
)
def test_a_parameters_closing_tag_may_be_misplaced_or_left_out(members, arguments):
    tools = [tool("f", TWO_STRINGS | {"required": ["a"]})]
    text = f"<tool_call>\n<function=f>\n{members}</function>\n</tool_call>\n" * 2
    expected = ("", "", [["f", json.dumps(arguments)]] * 2)
    assert parse([text], tools, "qwen3_coder") == parse(text, tools, "qwen3_coder") == expected
    lacking = "<tool_call>\n<function=f>\n<parameter=b>\ny\n</function>\n</tool_call>"
    for must_call in (True, False):
        check(compiled("qwen3_coder", tools=tools, must_call=must_call), [text.strip()], [lacking])


@pytest.mark.parametrize("name", ["read", "functions.read", "find"])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to={} <|constrain|>json",
        "<|channel|>analysis to={}",
        " to={}<|channel|>commentary json",
        "<|channel|>analysis<|message|><|end|><|start|>assistant to={}<|channel|>commentary json",
    ],
)
def test_harmony_may_leave_out_the_namespace(header, name):
    tools, start = [tool("read", COUNT), tool("find", COUNT)], header.format(name) + "<|message|>"
    assert parse(start + '{"n": 1}', tools, "harmony") == ("", "", [[name.removeprefix("functions."), '{"n": 1}']])
    for must_call in (True, False):
        constraint = compiled("harmony", tools=tools, must_call=must_call, may_think=True)
        check(constraint, [start + '{"n": 1}'], [start + "{}"])


@pytest.mark.parametrize("kind", ["", " <|constrain|>json", "<|constrain|>json", " json"])
def test_harmonys_answer_is_bare_whatever_its_header(kind):
    text = f'<|channel|>final{kind}<|message|>{{"n": 1}}'
    assert parse(text, form="harmony") == parse(text, TOOLS, "harmony", in_json=True) == ("", '{"n": 1}', [])
    assert accepts(compiled("harmony", schema=COUNT), text)
    prose = f"<|channel|>final{kind}<|message|>to=now, send(to=now)"
    assert parse(prose, TOOLS, "harmony") == ("", "to=now, send(to=now)", [])
    assert accepts(compiled("harmony", tools=TOOLS), prose)
