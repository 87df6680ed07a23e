"""The parser and the grammar of every form agree with each other."""

import json
import re
from functools import cache
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.chat.forms import FORMS
from tests.chat.replies import accepts, compiled, parse, tool, wander

POINT = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"enum": ["up", 1, None]}}, "required": ["x"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": -5, "maximum": 500},
        "flag": {"type": ["boolean", "null"]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
        "note": {"anyOf": [{"type": "string", "maxLength": 8}, {"type": "array", "items": {"type": "string"}}]},
    },
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {"Point": POINT},
}
TOOLS = [tool("edit", SCHEMA), tool("edit.all")]
TEXTS = st.lists(st.sampled_from([*"a1é \n\t\"'\\{}[],:=()<>", "true", "</tool_call>", "<think>"]), max_size=5).map(
    "".join
)
POINTS = st.fixed_dictionaries({"x": st.sampled_from([0, -1.5, 20])}, optional={"y": st.sampled_from(["up", 1, None])})
ARGUMENTS = st.fixed_dictionaries(
    {"text": TEXTS},
    optional={
        "count": st.integers(-5, 500),
        "flag": st.sampled_from([True, False, None]),
        "points": st.lists(POINTS, max_size=2),
        "note": st.lists(TEXTS, max_size=2),
    },
).flatmap(lambda arguments: st.permutations([*arguments.items()]).map(dict))
CALLS = st.lists(st.tuples(st.just("edit"), ARGUMENTS) | st.just(("edit.all", {})), min_size=1, max_size=2)

every_form = pytest.mark.parametrize("form", FORMS)


@cache
def grammar(form, must_call):
    return compiled(form, tools=TOOLS, must_call=must_call)


def calls_in(text, form):
    return [(name, json.loads(arguments)) for name, arguments in parse([text], TOOLS, form)[2]]


@every_form
@settings(max_examples=60)
@given(data=st.data())
def test_any_cutting_parses_as_the_whole_does(form, data):
    spec = FORMS[form]
    whole = [block.write(data.draw(CALLS)) for block in spec.blocks] + [spec.thought.open, spec.thought.close]
    fragments = [*whole, *sorted(spec.tags), *re.split(r"(?<=[>:,(])", whole[0]), '{"name": "edit", ', *'{}"\\< \na']
    text = "".join(data.draw(st.lists(st.sampled_from(whole) | st.sampled_from(fragments), max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    parts = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    options = data.draw(st.fixed_dictionaries({"thinking": st.booleans(), "in_json": st.booleans()}))
    first, *others = (parse(each, TOOLS, form, **options) for each in ([text], parts, text))
    assert others == [first, first]


@every_form
@settings(max_examples=25)
@given(calls=CALLS)
def test_valid_calls_are_allowed_and_read_back(form, calls):
    calls = calls if FORMS[form].parallel else calls[:1]
    for block in FORMS[form].blocks:
        text = block.write(calls)
        assert calls_in(text, form) == calls
        assert accepts(grammar(form, must_call=True), text)
        assert accepts(grammar(form, must_call=False), text)


@every_form
@pytest.mark.parametrize("must_call", [True, False])
def test_whatever_the_grammar_allows_parses_to_valid_arguments(form, must_call):
    start = "" if must_call else FORMS[form].blocks[0].open or '{"name": "edit", "parameters":'
    for seed in range(30):
        text = wander(grammar(form, must_call), start, seed)
        assert calls_in(text, form), text
        for name, arguments in calls_in(text, form):
            jsonschema.validate(arguments, {"edit": SCHEMA, "edit.all": {"maxProperties": 0}}[name])
        assert parse([text], TOOLS, form)[:2] == ("", "")
