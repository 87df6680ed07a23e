"""JSON schemas: their limits, what llguidance can enforce of them, and the types that they allow."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvfold.chat.request import Json
from kvfold.errors import SchemaError

MAX_KEYS = 1024  # in one object of a schema
MAX_REFERENCE_DEPTH = 1024

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
# A verbose error quotes the reply. The rest leave room for an object of `MAX_KEYS` optional properties.
LIMITS = LLParserLimits(
    verbose_errors=False, max_items_in_row=32_768, step_max_items=4_000_000, step_lexer_fuel=4_000_000
)
_BYTES = LLTokenizer("byte")
# The spacing of `json.dumps`. Free white space lets a small model ramble for ever, and templates write a past call
# with this spacing, so the next turn's prompt matches the cached tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NAMED_SCHEMAS = {"properties", "$defs", "definitions"}
_INNER_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
# Keywords that llguidance enforces for some values or for none. It is asked about each.
DOUBTFUL = {
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("contains", "minContains", "maxContains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "patternProperties", "pattern", "format"),
}


def json_rule(schema: Any, *, strict: bool) -> str:
    """A schema in Lark. An object's properties come in the schema's order."""
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": not strict}})


def grammar_error(grammar: str) -> str:
    """Why llguidance refuses a grammar, or nothing."""
    return reason(LLMatcher.validate_grammar(grammar, limits=LIMITS))


def matches(grammar: str, text: str) -> bool:
    """Whether a grammar allows the whole of a text."""
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=LIMITS)
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


def reason(error: str) -> str:
    """An error's first line, without its place in our own grammar."""
    return re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0][:500])


def enforceable(schema: Json, *, strict: bool) -> Json:
    """The schema without the keywords that cannot be enforced. With `strict`, such a keyword is an error."""

    def keep(node: Any) -> Any:
        if not isinstance(node, dict):
            return [*map(keep, node)] if isinstance(node, list) else node
        kept = {}
        for keyword, value in node.items():
            if keyword == "$ref" and not str(value).startswith("#"):
                if strict:
                    raise SchemaError(f"$ref must point inside the schema; {value!r:.200} is never fetched")
            elif keyword in DOUBTFUL and not _is_enforced(keyword, json.dumps(value)):
                if strict:
                    raise SchemaError(f"the keyword {keyword!r} cannot be enforced as {json.dumps(value):.200}")
            elif keyword in _NAMED_SCHEMAS | {"patternProperties"} and isinstance(value, dict):
                kept[keyword] = {name: keep(inner) for name, inner in value.items()}
            else:
                kept[keyword] = keep(value) if keyword in _INNER_SCHEMAS else value
        if "patternProperties" in node.keys() - kept.keys():  # or the properties that it let in would be shut out
            kept.pop("additionalProperties", None)
        return kept

    _check_limits(schema)
    result: Json = keep(schema)
    return result


@lru_cache(maxsize=1024)
def _is_enforced(keyword: str, value: str) -> bool:
    given = json.loads(value)
    if keyword == "patternProperties" and isinstance(given, dict):
        given = dict.fromkeys(given, True)
    return not grammar_error("start: " + json_rule({keyword: given}, strict=True))


def _check_limits(schema: Json) -> None:
    """Refuses what llguidance must not see.

    It follows references by recursion, so a long chain overflows the stack and kills the process. A chain reaches each
    target once, so it is no deeper than the sum over targets of their deepest reference.
    """
    deepest: dict[str, int] = {}

    def visit(node: Any, depth: int) -> None:
        if isinstance(node, dict):
            required = node["required"] if isinstance(node.get("required"), list) else ()
            if max(len(node), len(required)) > MAX_KEYS:  # compiling takes time that grows with its square
                raise SchemaError(f"an object in the schema has more than {MAX_KEYS} keys")
            if isinstance(target := node.get("$ref"), str):
                deepest[target] = max(depth, deepest.get(target, 0))
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                visit(child, depth + 1)

    visit(schema, 1)
    if sum(deepest.values()) > MAX_REFERENCE_DEPTH:
        raise SchemaError(f"the schema's references could nest more than {MAX_REFERENCE_DEPTH} levels deep")


def branches(schema: Any, root: Any, *, strict: bool = False) -> Iterator[Json]:
    """The alternatives that a schema offers, through references and unions that stand alone."""
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if node is False or id(node) in seen:
            continue
        seen.add(id(node))
        node = node if isinstance(node, dict) else {}
        match {keyword: value for keyword, value in node.items() if keyword in SHAPING}:
            case {"$ref": str(target), **rest} if not rest:
                pending.append(_resolve(target, root))
            case {"allOf": [only], **rest} if not rest:
                pending.append(only)
            case {"anyOf": list(options), **rest} if not rest:
                pending += reversed(options)
            case {"oneOf": list(options), **rest} if not rest and not strict:
                pending += reversed(options)
            case _:
                yield node


SHAPING = {
    *("type", "enum", "const", "$ref", "required", "properties", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *_INNER_SCHEMAS,
    *DOUBTFUL,
}


def _resolve(target: str, root: Any) -> Any:
    """What a reference points at. One that is not a JSON pointer into the schema is left for llguidance to judge."""
    node = root
    try:
        for step in unquote(target).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        node = None
    return node if node is not None and target.partition("/")[0] == "#" else {"allOf": [{"$ref": target}, True]}


def own_types(branch: Json) -> list[str]:
    stated = branch.get("type", TYPES)
    types = [name for name in TYPES if name in (stated if isinstance(stated, list | tuple) else [stated])]
    if (values := listed_values(branch)) is not None:
        return [name for name in types if any(has_type(value, name) for value in values)]
    return ["object"] if "type" not in branch and "properties" in branch else types


def listed_values(branch: Json) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def has_type(value: Any, name: str) -> bool:
    kinds = (str,), (int,), (int, float), (bool,), (type(None),), (list,), (dict,)
    return type(value) in kinds[TYPES.index(name)]


def types_of(schema: Any, root: Any) -> set[str]:
    return {name for branch in branches(schema, root) for name in own_types(branch)} or set(TYPES)


def member_schema(root: Any, key: str) -> Any:
    """The schema of one argument."""
    options = []
    for branch in branches(root, root):
        listed = branch.get("properties")
        options.append(
            listed[key] if isinstance(listed, dict) and key in listed else branch.get("additionalProperties")
        )
    return {"anyOf": [option for option in options if option is not None] or [True]}
