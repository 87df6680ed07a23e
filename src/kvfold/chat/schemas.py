"""What kvfold asks of llguidance about a JSON schema, and the limits on a schema's size."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvfold.chat.request import Json
from kvfold.errors import SchemaError

MAX_KEYS = 1024  # in one object of a schema

# A verbose error quotes the reply. The rest leave room for 512 tools, or an object of `MAX_KEYS` optional properties.
LIMITS = LLParserLimits(
    verbose_errors=False,
    max_items_in_row=32_768,
    step_max_items=4_000_000,
    initial_lexer_fuel=16_000_000,
    step_lexer_fuel=4_000_000,
)
_BYTES = LLTokenizer("byte")


def literal(text: str) -> str:
    """Fixed text in Lark."""
    if re.search("[\ud800-\udfff]", text):
        raise SchemaError(f"{text!r:.80} holds half of a surrogate pair, which no model can write")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def json_rule(schema: Json) -> str:
    """The schema of a number or a string, in Lark."""
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


@lru_cache(maxsize=4096)
def rule_error(rule: str) -> str:
    """Why llguidance refuses a rule, or nothing."""
    return reason(LLMatcher.validate_grammar(f"start: {rule}", limits=LIMITS))


def fits(text: str, keywords: Json) -> bool:
    """Whether a string obeys these keywords. llguidance matches a pattern in linear time, which `re` does not."""
    matcher = _matcher(json_rule({"type": "string"} | keywords)).deep_copy()
    spelled = json.dumps(text, ensure_ascii=False).encode(errors="replace")
    return matcher.consume_tokens(list(spelled)) and matcher.is_accepting()


@lru_cache(maxsize=64)
def _matcher(rule: str) -> LLMatcher:
    return LLMatcher(_BYTES, f"start: {rule}", log_level=0, limits=LIMITS)


def reason(error: str) -> str:
    """An error's first line, without its place in our own grammar."""
    if "u16::MAX" in error or "CSymIdx" in error:
        return "the schemas together have more properties than one grammar has room for"
    return re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0][:500])


def check_size(schema: Json) -> None:
    """Compiling an object takes time that grows with the square of its keys."""
    nodes: list[Any] = [schema]
    for node in nodes:
        if isinstance(node, dict):
            required = node["required"] if isinstance(node.get("required"), list) else ()
            if max(len(node), len(required)) > MAX_KEYS:
                raise SchemaError(f"an object in the schema has more than {MAX_KEYS} keys")
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
