import json
import socket

import pytest

from kvfold.server.errors import ApiError
from kvfold.server.grammar import GrammarCompiler, reply_grammar
from kvfold.server.schemas import ChatRequest

TOKENS = [bytes([byte]) for byte in range(256)] + [b"<eos>", b"<eot>", b"<tool_call>", b"</think>", b'{"']
EOS = (256, 257)
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def compiled(*, thinking=False, may_think=False, encode=lambda text: list(text.encode()), **fields):
    request = ChatRequest.parse(json.dumps({"messages": [{"role": "user", "content": "a"}], **fields}).encode())
    grammar = reply_grammar(request, thinking=thinking, may_think=may_think)
    return grammar and GrammarCompiler(TOKENS, EOS, EOS, encode, len(TOKENS)).compile(grammar)


def accepts(constraint, text):
    constraint = constraint.copy()
    for byte in text.encode():
        if not constraint.allowed()[byte]:
            return False
        constraint.accept(byte)
    return all(constraint.allowed()[eos] for eos in EOS)


def check(constraint, good, bad):
    assert [text for text in good if not accepts(constraint, text)] == []
    assert [text for text in bad if accepts(constraint, text)] == []


TOOLS = [tool("count", COUNT), tool("now")]
ONE, TWO = call("count", {"n": 1}), call("now", {})


def test_json():
    check(compiled(response_format={"type": "json_object"}), ["{}", '{"a": [1, "é"]}'], ["[]", "a", "{", "{} "])
    check(compiled(response_format=schema_format(COUNT)), ['{"n": -3}'], ["{}", '{"n": "3"}', '{"n": 1, "m": 2}'])


def test_a_required_call():
    bad = ["", "prose", f"prose {ONE}", call("count", {}), call("other", {}), call("now", {"n": 1})]
    check(compiled(tools=TOOLS, tool_choice="required"), [ONE, TWO, f"{ONE}\n{TWO}"], bad)
    check(compiled(tools=TOOLS, tool_choice="required", parallel_tool_calls=False), [ONE], [f"{ONE}\n{TWO}"])
    check(compiled(tools=TOOLS, tool_choice=tool("now")), [TWO], [ONE, f"{TWO}\n{TWO}"])


def test_an_optional_call_is_free_unless_something_is_promised():
    assert compiled(tools=TOOLS) is None
    assert compiled(tools=TOOLS, tool_choice="none") is None
    strict = compiled(tools=[tool("count", COUNT, strict=True)])
    check(strict, ["", "prose\n<tool", f"so\n{ONE}\n{ONE}\ndone"], [call("count", {}), "a <tool_call> b"])
    check(compiled(tools=TOOLS, parallel_tool_calls=False), ["prose", f"so {ONE}"], [f"{ONE}\n{TWO}"])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("now")]}}
    check(compiled(tools=TOOLS, tool_choice=allowed), ["prose", TWO], [ONE])
    check(compiled(tools=TOOLS, response_format=schema_format(COUNT)), [ONE, '{"n": 1}'], ["prose"])


def test_a_tool_takes_only_the_arguments_that_it_lists_unless_it_says_otherwise():
    def takes_others(**parameters):
        constraint = compiled(tools=[tool("f", {"type": "object", **parameters})], tool_choice="required")
        return accepts(constraint, call("f", {"other": 1}))

    listed = {"n": {"type": "integer"}}
    assert not takes_others(properties={})
    assert not takes_others(properties=listed)
    assert takes_others()
    assert takes_others(properties=listed, additionalProperties=True)
    assert takes_others(properties=listed, required=["other"])
    assert takes_others(properties=listed, allOf=[{"properties": {"other": {}}}])


def test_a_thought_may_come_first():
    fields = {"response_format": {"type": "json_object"}}
    check(compiled(may_think=True, **fields), ["{}", "<think>\na {\n</think>\n\n{}"], ["<think>a</think>b"])
    check(compiled(thinking=True, **fields), ["a</think>{}"], ["{}"])
    check(compiled(**fields), [], ["<think>a</think>{}"])


def test_each_tool_has_its_own_definitions():
    def boxed(kind):
        return {"properties": {"x": {"$ref": "#/$defs/X"}}, "required": ["x"], "$defs": {"X": {"type": kind}}}

    constraint = compiled(tools=[tool("a", boxed("string")), tool("b", boxed("integer"))], tool_choice="required")
    check(constraint, [call("a", {"x": "1"}), call("b", {"x": 1})], [call("a", {"x": 1}), call("b", {"x": "1"})])


def test_forced_text_survives_a_tokenizer_that_adds_a_space():
    constraint = compiled(response_format=schema_format({"const": {"a": "é"}}), encode=lambda t: list(f" {t}".encode()))
    text = b""
    while (token := int(constraint.allowed().argmax())) not in EOS:
        constraint.accept(token)
        text += TOKENS[token]
    assert json.loads(text) == {"a": "é"}


def test_a_keyword_that_cannot_be_enforced_is_named():
    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    sneaky = unique | {"x-guidance": {"lenient": True}}
    for fields in (
        {"response_format": schema_format(unique)},
        {"response_format": schema_format(sneaky)},
        {"tools": [tool("f", unique, strict=True)]},
    ):
        with pytest.raises(ApiError, match="uniqueItems"):
            compiled(**fields)
    assert accepts(compiled(tools=[tool("f", unique)], tool_choice="required"), call("f", {"a": [1]}))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nonsense"},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "#/nowhere"},
        {"$ref": "#"},
        {"properties": {str(key): {} for key in range(1025)}},
    ],
)
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(ApiError, match="schema"):
        compiled(response_format=schema_format(schema))


@pytest.mark.parametrize("link", [lambda to: to, lambda to: {"anyOf": [to]}, lambda to: {"allOf": [to, to]}])
def test_a_chain_of_references_cannot_overflow_the_stack(link):
    def chain(length, nesting):
        links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
        for _ in range(nesting):
            links = {name: {"items": to} for name, to in links.items()}
        links = {name: link(to) for name, to in links.items()} | {str(length): {"type": "integer"}}
        return schema_format({"$ref": "#/$defs/0", "$defs": links})

    assert accepts(compiled(response_format=chain(200, 0)), "1")
    with pytest.raises(ApiError, match="levels deep"):
        compiled(response_format=chain(200, 40))


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"properties": {"a": {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}}}
        for fields in ({"response_format": schema_format(schema)}, {"tools": [tool("f", schema, strict=True)]}):
            with pytest.raises(ApiError, match="never fetched"):
                compiled(**fields)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
