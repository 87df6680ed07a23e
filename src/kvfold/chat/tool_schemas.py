"""Puts a tool's schema in a form that a template can show.

Most templates print a schema as JSON. Some, as Gemma 4's and gpt-oss's do, walk it, and skip or fail on what they do
not expect. For those, references are written out, and whatever would still be lost moves into a description as JSON.
The grammar keeps to the schema as it was given.
"""

import json
from collections.abc import Iterator
from typing import Any

from kvfold.chat.request import Json, Tool
from kvfold.chat.template import Template

_MAX_REFERENCES = 256  # that are written out in one schema, which could otherwise double in size at each level
_DEFINITIONS = ("$defs", "definitions")
_VALUES = ("enum", "const", "default", "examples")  # these keywords hold data, and not schemas
_MINOR = ("type", "title", "required", "nullable", "$schema")  # shown in some way of the template's own, or not missed


def shown_tool(tool: Tool, template: Template) -> Json:
    given = tool.shown.get("function", tool.shown)
    function = given
    if not template.bare_tools:
        function = {"description": "", "parameters": {"type": "object", "properties": {}}} | function
    if tool.parameters and not template.whole_schemas:
        function = _fitted(function, _written_out(tool.parameters), template)
    return tool.shown if function is given else {"type": "function", "function": function}


def _fitted(function: Json, schema: Json, template: Template) -> Json:
    listed, required = schema.get("properties"), schema.get("required")
    properties, notes = {}, []
    for name, parameter in (listed if isinstance(listed, dict) else {}).items():
        if _shows_name(name, template):
            properties[name] = _parameter(parameter if isinstance(parameter, dict) else {}, template)
        else:
            kind = "required" if isinstance(required, list) and name in required else "optional"
            notes.append(f"It also takes the {kind} parameter {_json(name)}: {_json(parameter)}")
    others = {key: value for key, value in schema.items() if _matters(key, value) and key != "properties"}
    others.pop("description", None)
    if others:
        notes.append(f"Its arguments also follow this schema: {_json(others)}")
    kept = {key: value for key, value in schema.items() if key not in others} | {"properties": properties}
    description = "\n".join(filter(None, [function.get("description"), *notes]))
    return function | {"description": description, "parameters": {"type": "object"} | kept}


def _parameter(schema: Json, template: Template) -> Json:
    typed = {"type": schema["type"]} if "type" in schema else {}
    plain = _text(typed, template)

    def shown(key: str) -> bool:
        text, value = _text(typed | {key: schema[key]}, template), schema[key]
        words = [*_words(key, value)]
        missing = any(text.count(word) <= plain.count(word) for _, word in words)
        hidden = any(is_name and not _shows_name(word, template) for is_name, word in words)
        return text not in ("", plain) and not missing and not hidden

    rules = [key for key, value in schema.items() if _matters(key, value) and key != "description"]
    lost = [key for key in rules if not shown(key)]
    if not _text({key: value for key, value in schema.items() if key not in (*lost, "description")}, template):
        lost = [key for key in schema if key != "description"]
    if not lost:
        return schema
    lost += ["required"] * ("properties" in lost and "required" in schema)
    moved = {key: schema[key] for key in lost}
    description = " ".join(filter(None, [str(schema.get("description") or ""), _json(moved)]))
    return {key: value for key, value in schema.items() if key not in moved} | {"description": description}


def _text(schema: Json, template: Template, name: str = "probe") -> str:
    return template.with_parameters({"type": "object", "properties": {name: schema}})


def _shows_name(name: str, template: Template) -> bool:
    """Gemma 4's template takes a parameter that is named like a keyword for that keyword."""
    keyword = name in (*_MINOR, *_VALUES, "description", "properties", "items")
    return not keyword or "the_sign" in _text({"type": "string", "description": "the_sign"}, template, name)


def _matters(key: str, value: Any) -> bool:
    return key not in _MINOR and value is not None and not (key == "additionalProperties" and isinstance(value, bool))


def _words(key: str, value: Any) -> Iterator[tuple[bool, str]]:
    """What a reader must be shown of a keyword's value, each with whether it is a property's name."""
    if isinstance(value, list):
        for item in value:
            yield from _words(key, item)
    elif isinstance(value, dict):
        for inner, item in value.items():
            if key == "properties":
                yield True, inner
                yield from _words("", item)
            elif _matters(inner, item):
                yield from _words(inner, item)
    elif value not in ("", None) and not isinstance(value, bool):
        yield False, str(value)


def _written_out(root: Json) -> Json:
    """References give way to their targets, and "this or null" to `nullable`. One that is recursive stays."""
    budget, needs_definitions = _MAX_REFERENCES, False
    targets = {
        f"#/{key}/{name}": target
        for key in _DEFINITIONS
        if isinstance(root.get(key), dict)
        for name, target in root[key].items()
        if isinstance(target, dict)
    }

    def write(node: Any, inside: tuple[str, ...]) -> Any:
        nonlocal budget, needs_definitions
        if not isinstance(node, dict):
            return [write(item, inside) for item in node] if isinstance(node, list) else node
        match node:
            case {"$ref": str(name), **rest} if (
                name in targets and name not in inside and budget and not _clash(targets[name], rest)
            ):
                budget -= 1
                return write(targets[name] | rest, (*inside, name))
            case {"allOf": [dict(only)], **rest} if not _clash(only, rest):
                return write(only | rest, inside)
            case {"anyOf": [dict(only), {"type": "null"}], **rest} if not _clash(only, rest):
                return write(only | rest | {"nullable": True}, inside)
        needs_definitions |= "$ref" in node
        written = {
            key: value if key in _VALUES else write(value, inside) for key, value in node.items() if key != "properties"
        }
        if isinstance(listed := node.get("properties"), dict):
            written["properties"] = {name: write(value, inside) for name, value in listed.items()}
        return written

    schema: Json = write({key: value for key, value in root.items() if key not in _DEFINITIONS}, ())
    return schema | {key: root[key] for key in _DEFINITIONS if key in root and needs_definitions}


def _clash(first: Json, second: Json) -> bool:
    return any(first[key] != second[key] for key in first.keys() & second.keys() - {"description", "title", "default"})


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
