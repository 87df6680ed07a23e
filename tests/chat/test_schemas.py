"""No rule of a schema is lost in any syntax. `jsonschema` is the judge."""

import json
import random
import warnings

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from kvfold.chat.expansion import arguments_of
from kvfold.chat.forms import FORMS
from kvfold.errors import SchemaError
from tests.chat.replies import accepts, compiled, parse, tool, wander

SYNTAXES = ["hermes", "qwen3_coder", "glm4.7", "gemma4", "lfm2"]
every_syntax = pytest.mark.parametrize("form", SYNTAXES)

KEYS = ["a", "b", "xa"]
NUMBERS = [-(2**63) - 1, -(2**63), -12, -1, 0, 1, 2, 6, 4021, 2**63 - 1, 2**63, 2**64 - 1, 2**64]
SCALARS = [None, True, False, *NUMBERS, -1.5, 0.5, 2.25, "", "a", "ab", "ba é", "4021", "true", "a\nb"]
VALUES = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=3,
)
COUNTS, SMALL = st.integers(0, 3), st.sampled_from([-12, -1.5, 0, 0.5, 2, 6])
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def typed(name, **keywords):
    return st.fixed_dictionaries({"type": st.just(name)}, optional=keywords)


def nested(inner):
    some, keys = st.lists(inner, min_size=1, max_size=3), st.sampled_from(KEYS)
    objects = typed(
        "object",
        properties=st.dictionaries(keys, inner, max_size=2),
        required=st.lists(keys, unique=True, max_size=2),
        patternProperties=st.fixed_dictionaries({"^x": inner}),
        minProperties=COUNTS,
        maxProperties=COUNTS,
    )
    objects = st.builds(lambda own, others: own | {"additionalProperties": others}, objects, st.booleans() | inner)
    arrays = typed("array", prefixItems=some, items=st.booleans() | inner, minItems=COUNTS, maxItems=COUNTS)
    unions = st.builds(lambda keyword, options: {keyword: options}, st.sampled_from(["allOf", "anyOf", "oneOf"]), some)
    beside = unions | st.just({"$ref": "#/$defs/shared"}) | st.fixed_dictionaries({"not": inner})
    return objects | arrays | unions | st.builds(dict.__or__, inner, beside)


LEAVES = st.one_of(
    typed("integer", **dict.fromkeys(BOUNDS, st.sampled_from(NUMBERS))),
    typed("number", **dict.fromkeys(BOUNDS, SMALL), multipleOf=st.sampled_from([0.5, 3])),
    typed("string", minLength=COUNTS, maxLength=COUNTS, pattern=st.sampled_from(["^a", "a|^4", r"^\d+$"])),
    st.sampled_from([{}, {"type": ["string", "null"]}, {"type": ["boolean", "integer"]}, {"$ref": "#/$defs/shared"}]),
    st.fixed_dictionaries({"enum": st.lists(VALUES, min_size=1, max_size=4)}, optional={"minimum": SMALL}),
)
SCHEMAS = st.recursive(LEAVES, nested, max_leaves=5)
SHARED = LEAVES.filter(lambda schema: "$ref" not in schema) | st.just({"items": {"$ref": "#/$defs/shared"}})


def sample(schema, rng):
    """A value that often obeys a schema, and often only just fails to."""
    if not isinstance(schema, dict) or rng.random() < 0.1:
        return rng.choice([*SCALARS, [], {}])
    if options := [each for keyword in ("allOf", "anyOf", "oneOf") for each in schema.get(keyword, [])]:
        return sample(rng.choice(options), rng)
    if schema.get("type") == "object":
        keys = rng.sample(KEYS, rng.randrange(3)) + schema.get("required", [])
        return {key: sample(schema.get("properties", {}).get(key, schema["additionalProperties"]), rng) for key in keys}
    if schema.get("type") == "array":
        places = schema.get("prefixItems", []) + [schema.get("items")] * 3
        return [sample(place, rng) for place in places[: rng.randrange(4)]]
    kind = {"string": str, "integer": int, "number": int | float}.get(str(schema.get("type")), object)
    return rng.choice(schema.get("enum", [each for each in SCALARS if isinstance(each, kind)]))


def boxed(member, **more):
    return {"type": "object", "properties": {"v": member}, "required": ["v"], **more}


def written(form, arguments):
    return json.dumps(arguments) if form is None else FORMS[form].blocks[0].write([("f", arguments)])


def read(form, schema, text):
    return json.loads(text if form is None else parse([text], [tool("f", schema)], form)[2][0][1])


def held_to(form, schema):
    if form is None:
        return compiled(schema=schema, strict=True)
    return compiled(form, tools=[tool("f", schema, strict=True)], must_call=True, parallel=False)


def within_limits(form, schema, value):
    """Whether a valid value is sure to be allowed, by the limits in chat/layout.py."""
    text, spelled = json.dumps(schema), json.dumps(value)
    if '"required"' in json.dumps(schema["properties"]) and ('"oneOf"' in text or '"not"' in text):
        return False
    if any(str(abs(each)) in spelled for each in NUMBERS if abs(each) > 10**15) and '"number"' in text:
        return False
    return form is not None or spelled.count(":") < 3  # an answer's keys have an order


@pytest.mark.parametrize("form", [*SYNTAXES, None])
@settings(max_examples=40, phases=[Phase.generate])  # shrinking takes minutes
@given(member=SCHEMAS, shared=SHARED, seed=st.integers(0, 1000))
def test_what_is_allowed_is_valid_and_what_is_valid_is_allowed(form, member, shared, seed):
    schema = boxed(member, **{"$defs": {"shared": shared}})
    valid, rng = Draft202012Validator(schema).is_valid, random.Random(seed)
    values = [*{repr(each): {"v": each} for each in (sample(member, rng) for _ in range(12))}.values()]
    expected = [repr(value) for value in values if valid(value) and within_limits(form, schema, value)]
    try:
        constraint = held_to(form, schema)
    except SchemaError as error:
        refusal = str(error)
        assert "cannot be enforced" in refusal or ("allows no" in refusal and not expected)
        return
    for value in values:
        text = written(form, value).replace("\\u00e9", "é")
        if accepts(constraint, text):
            assert valid(read(form, schema, text)), text
        else:
            assert repr(value) not in expected, text
        admitted = arguments_of(tool("f", schema)).admits(value)
        assert valid(value) if admitted else repr(value) not in expected
    if text := wander(constraint, "", seed, longest=250):
        assert valid(read(form, schema, text)), text


DEFS = {"$defs": {"S": {"type": "string"}, "N": {"type": "integer", "minimum": 5}}}
S, N = {"$ref": "#/$defs/S"}, {"$ref": "#/$defs/N"}
EITHER = {"properties": {"a": N, "b": N}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
KINDS = [{"properties": {"k": {"const": k}, "x": x}, "required": ["k"]} for k, x in (("n", N), ("s", S))]


@every_syntax
@pytest.mark.parametrize(
    ("member", "good", "bad"),
    [
        (N | {"maximum": 7}, [5, 7], [4, 8, "a"]),
        ({"type": "array", "prefixItems": [N, S], "items": False}, [[5, "a"], [5]], [[4], [5, 5], [5, "a", 5]]),
        ({"oneOf": [N, {"type": "array", "items": S}]}, [5, ["a"]], [4, [5]]),
        (EITHER, [{"a": 5}, {"b": 5}], [{}, {"a": 5, "b": 5}, {"a": 4}]),
        ({"oneOf": KINDS}, [{"x": 5, "k": "n"}, {"k": "s", "x": "a"}], [{"x": 5, "k": "s"}]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [-(2**63) - 1, 2**63]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [0, 2**64 - 1], [-1, 2**64]),
        ({"type": "number", "minimum": -1.7e308, "maximum": 5}, [-1.5, 5], [5.5]),
        ({"type": "number", "minimum": 1e-300}, [0.5], [0]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.5], [0]),
        ({"enum": [1, 5, 9], "minimum": 5}, [5, 9], [1, 6]),
        ({"type": "string", "pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
        ({"properties": dict.fromkeys("abc", N), "maxProperties": 1}, [{}, {"c": 5}], [{"a": 5, "b": 5}]),
        ({"properties": dict.fromkeys("abc", N), "minProperties": 2}, [{"c": 5, "a": 5}], [{}, {"a": 5}]),
        ({"type": "object", "minProperties": 1, "maxProperties": 1}, [{"a": 5}], [{}, {"a": 5, "b": 5}]),
    ],
)
def test_rules_that_meet_are_all_enforced(form, member, good, bad):
    constraint = held_to(form, boxed(member, **DEFS))
    assert [each for each in good + bad if accepts(constraint, written(form, {"v": each}))] == good


@pytest.mark.parametrize("form", ["qwen3_coder", "glm4.7"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (boxed(S | {"minLength": 1}), {"v": "4021"}),
        (boxed({"anyOf": [S, {"type": "null"}], "maxLength": 9}), {"v": "4021"}),
        (boxed({"anyOf": [S, {"type": "integer", "maximum": 9}]}), {"v": "4021"}),
        ({"type": "object", "oneOf": [boxed(S), {"properties": {"w": N}, "required": ["w"]}]}, {"v": "4021"}),
        ({"type": "object", "oneOf": KINDS}, {"x": "4021", "k": "s"}),
        ({"type": "object", "oneOf": KINDS}, {"x": 4021, "k": "n"}),
    ],
)
def test_bare_digits_take_the_type_that_the_whole_schema_gives_them(form, schema, arguments):
    text = written(form, arguments)
    assert accepts(held_to(form, schema | DEFS), text)
    assert read(form, schema | DEFS, text) == arguments


@every_syntax
@pytest.mark.parametrize("number", ["1e999", "-1E+400", "9" * 400 + ".0"], ids=len)
def test_no_number_is_infinite(form, number):
    schema = boxed({"type": "number"})
    text = written(form, {"v": 7}).replace("7", number)
    assert not accepts(held_to(form, schema), text)
    assert read(form, schema, text) == {"v": number}  # where no grammar held it


def test_a_rule_that_only_json_can_hold_is_named_in_the_other_syntaxes():
    tools = [tool("dated", boxed({"type": "string", "format": "date"}))]
    with warnings.catch_warnings(action="error"):
        assert not accepts(compiled(tools=tools), FORMS["hermes"].blocks[0].write([("dated", {"v": "today"})]))
    with pytest.warns(UserWarning, match="'dated'.*'format'"):
        compiled("gemma4", tools=tools)
