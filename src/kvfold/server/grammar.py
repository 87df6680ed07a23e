"""Holds a reply to a JSON schema or to tool calls, through llguidance."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from kvfold.server.errors import ApiError
from kvfold.server.limits import MAX_REFERENCE_DEPTH, MAX_SCHEMA_KEYS
from kvfold.server.reply import CALL, END_CALL, END_THINK, THINK
from kvfold.server.schemas import ChatRequest, Function

# The spacing of `json.dumps`. Free white space lets a small model ramble for ever, and templates write a past call
# with this spacing, so the next turn's prompt matches the cached tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS: dict[str, Any] = {"properties": {}}
_OTHER_ARGUMENTS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}
_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the reply


def reply_grammar(request: ChatRequest, *, thinking: bool, may_think: bool) -> str | None:
    """The Lark grammar of the whole reply, or None if it is free. `thinking`: the prompt has opened a thought."""
    functions, schema = request.callable_functions, request.reply_schema
    single = not request.parallel_tool_calls or request.tool_choice.type == "function"
    strict = single or request.tool_choice.names or any(function.strict for function in functions)
    calls = f'"{CALL}" call' if single else f'"{CALL}" call ("\\n{CALL}" call)*'
    rules = [r"TEXT: /(?s:.*)/"]
    if functions:
        rules += [f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}"]
        rules += [f"call_{index}: {_call(function)}" for index, function in enumerate(functions)]

    if request.tool_choice.required:
        body = calls
    elif schema is not None:
        rules += [f"reply: {_json(schema, 'response_format')}"]
        body = f"reply | {calls}" if functions else "reply"
    elif functions and strict:  # free text, in which a call that is opened must be valid
        rules += [f'opening[lazy]: TEXT "{CALL}"']
        body, may_think = "TEXT | opening call" if single else "(opening call)* TEXT", False
    else:
        return None

    rules += [f'thought[lazy]: TEXT "{END_THINK}"', r"GAP: /\n{1,2}/"]
    lead = "thought GAP?" if thinking else f'("{THINK}" thought GAP?)?' if may_think else ""
    return "\n".join([f"start: {lead} ({body})", *rules])


def _call(function: Function) -> str:
    head = json.dumps(f'\n{{"name": "{function.name}", "arguments": ')
    # As with OpenAI, only a strict tool is refused for a keyword that cannot be enforced.
    options = {} if function.strict else {"lenient": True, "coerce_one_of": True}
    arguments = _json(_closed(function.parameters or _NO_ARGUMENTS) | {"type": "object"}, "tools", **options)
    return f'{head} {arguments} "}}\\n{END_CALL}"'


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists, though JSON Schema would let the model make up others."""
    listed, required = parameters.get("properties"), parameters.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or parameters.keys() & _OTHER_ARGUMENTS:
        return parameters
    complete = all(isinstance(name, str) and name in listed for name in required)
    return parameters | {"additionalProperties": False} if complete else parameters


def _json(schema: dict[str, Any], param: str, **options: bool) -> str:
    _check_schema(schema, param)
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | options})


def _check_schema(schema: dict[str, Any], param: str) -> None:
    """Refuses what llguidance must not see.

    It follows references by recursion, so a long chain overflows the stack and kills the process. A chain reaches each
    target once, so it is no deeper than the sum over targets of their deepest reference.
    """
    deepest: dict[str, int] = {}

    def visit(node: Any, depth: int) -> None:
        if isinstance(node, dict):
            required = node["required"] if isinstance(node.get("required"), list) else ()
            if max(len(node), len(required)) > MAX_SCHEMA_KEYS:  # compiling takes time that grows with its square
                raise ApiError(f"an object in the schema has more than {MAX_SCHEMA_KEYS} keys", param=param)
            if isinstance(target := node.get("$ref"), str):
                if not target.startswith("#"):
                    raise ApiError(f"$ref must point inside the schema; {target!r:.200} is never fetched", param=param)
                deepest[target] = max(depth, deepest.get(target, 0))
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                visit(child, depth + 1)

    visit(schema, 1)
    if sum(deepest.values()) > MAX_REFERENCE_DEPTH:
        raise ApiError(f"the schema's references could nest more than {MAX_REFERENCE_DEPTH} levels deep", param=param)


class Constraint:
    """One sequence's place in a grammar, as the engine asks for it."""

    def __init__(self, matcher: LLMatcher, vocab: int) -> None:
        self._matcher, self._vocab = matcher, vocab

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocab)

    def allowed(self) -> NDArray[np.bool_]:
        """[vocab]"""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ApiError(f"the schema cannot be enforced: {_reason(self._matcher)}", code="invalid_json_schema")


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Building it and compiling both take long, so keep them off the loop."""

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        special_ids: Collection[int],
        eos_ids: Collection[int],
        encode: Callable[[str], list[int]],
        vocab: int,
    ) -> None:
        if not eos_ids:
            raise ApiError("the model has no end-of-sequence token, so a grammar could never end")
        self._vocab = vocab
        vocabulary = _Vocabulary(token_bytes, {*special_ids, *eos_ids}, min(eos_ids), encode)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), n_vocab=vocab, eos_token=sorted(eos_ids))

    def compile(self, grammar: str) -> Constraint:
        constraint = Constraint(LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS), self._vocab)
        constraint.allowed()  # fails now, while the failure can still be a 400
        return constraint


class _Vocabulary:
    """A tokenizer as `TokenizerWrapper` wants it."""

    bos_token_id = None

    def __init__(
        self, token_bytes: Sequence[bytes], special_ids: set[int], eos_id: int, encode: Callable[[str], list[int]]
    ) -> None:
        # llguidance marks a special token with a leading 0xFF, which no text can match.
        self.tokens = [b"\xff" + token if id in special_ids else token for id, token in enumerate(token_bytes)]
        self.eos_token_id = eos_id
        self._encode = encode
        self._ids = {token: id for id, token in enumerate(self.tokens) if token}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text that the grammar forces. They must spell it exactly."""
        ids = self._encode(text.decode(errors="ignore"))
        if b"".join(self.tokens[id] for id in ids) == text:
            return ids
        # The tokenizer has added a space, normalised the text or found a special token in it: take longest matches.
        ids, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                break
            ids.append(self._ids[text[start:end]])
            start = end
        return ids


def _reason(matcher: LLMatcher) -> str:
    """The error's first line, without its place in our own grammar."""
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0][:500])
