"""The rules for a tool's arguments or a JSON answer. What they do not enforce is a warning, or if strict an error."""

import json
import warnings
from functools import lru_cache

from kvfold.chat.expansion import parameters_of
from kvfold.chat.forms import Syntax
from kvfold.chat.layout import Layout, Rules
from kvfold.chat.request import Json, Tool
from kvfold.errors import SchemaError


def argument_rules(tool: Tool, syntax: Syntax) -> Rules:
    try:
        return _rules(f"calls of the tool {tool.name!r} are", parameters_of(tool), syntax, tool.strict)
    except SchemaError as error:
        lead = f"the schema of the strict tool {tool.name!r} is refused: "
        raise SchemaError(lead, *error.args, param="tools") from None


def answer_rules(schema: Json, *, strict: bool) -> Rules:
    """An object's properties come in the schema's order."""
    try:
        return _rules("answers are", json.dumps(schema), None, strict)
    except SchemaError as error:
        raise SchemaError("the answer's schema is refused: ", *error.args, param="response_format") from None


@lru_cache(maxsize=4096)  # an agent sends the same tools at every turn
def _rules(subject: str, schema: str, syntax: Syntax | None, strict: bool) -> Rules:
    try:
        rules, lost = Layout(schema, syntax).build()
    except SchemaError as error:
        if strict or syntax is None:
            raise
        warnings.warn(f"{subject} not held to its schema: {error}", stacklevel=1)
        return Layout("{}", syntax).build()[0]
    if lost:
        names = ", ".join(map(repr, lost)) + (" (one outside the schema is never fetched)" if "$ref" in lost else "")
        if strict:
            raise SchemaError(f"these keywords cannot be enforced as they are used: {names}")
        warnings.warn(f"{subject} not held to these keywords: {names}", stacklevel=1)
    return rules
