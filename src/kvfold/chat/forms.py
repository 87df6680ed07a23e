"""How models write thoughts and tool calls. This is data: the parser, the grammar and the prompt are made from it."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

NAME, ARGUMENTS, KEY, ID = "$name", "$arguments", "$key", "$id"
ID_PATTERN = "[A-Za-z0-9]{9}"
_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """How named values are written: `open`, then `key` `colon` value `after` for each, then `close`."""

    open: str = "{"
    key: str | None = None  # None writes it as a string
    colon: str = ": "
    after: str = ""
    comma: str = ", "
    close: str = "}"
    # With none, a string is bare: it runs up to `after`, and the schema gives its type.
    quotes: tuple[str, ...] = ('"',)
    escapes: bool = True  # without backslash escapes, a string cannot hold its own end
    pythonic: bool = False  # True, False and None are words too
    inner: "Syntax | None" = None  # of the lists and objects among the values, if it differs
    # The end of the call, where models may leave out the last `after`, and the line breaks around any.
    unclosed: str = ""
    last: bool = False  # this is the syntax of a value that runs into `unclosed`

    @property
    def tag(self) -> str:
        """What ends a bare value."""
        return self.after.strip()

    def write(self, value: Any) -> str:
        """An object of arguments, or one value."""
        if isinstance(value, dict):
            members = (self.write_key(key) + self.colon + self.write_member(item) for key, item in value.items())
            return self.open + self.comma.join(members) + self.close
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write, value))}]"
        if isinstance(value, str) and not self.escapes:
            return value.join(self.quotes[:1] * 2) if self.quotes else value
        return json.dumps(value, ensure_ascii=False)

    def write_key(self, key: str) -> str:
        return self.write(key) if self.key is None else self.key.replace(KEY, key)

    def write_member(self, value: Any) -> str:
        return (self if isinstance(value, str) else self.inner or self).write(value) + self.after


JSON = Syntax()
_PYTHON_VALUES = Syntax(quotes=('"', "'"), pythonic=True)
_PYTHON = replace(_PYTHON_VALUES, open="(", key=KEY, colon="=", close=")", inner=_PYTHON_VALUES)
_GEMMA = Syntax(key=KEY, colon=":", comma=",", quotes=('<|"|>',), escapes=False, pythonic=True)
_TAGGED = Syntax(open="", comma="", close="", quotes=(), escapes=False, pythonic=True, inner=JSON)
_QWEN = replace(
    _TAGGED, key=f"<parameter={KEY}>", colon="\n", after="\n</parameter>\n", unclosed="</function>\n</tool_call>"
)
_GLM = replace(_TAGGED, key=f"<arg_key>{KEY}</arg_key>", colon="<arg_value>", after="</arg_value>")


@dataclass(frozen=True, kw_only=True)
class Block:
    """A run of calls: `open`, `lead`, the calls with `comma` between them, and `close`."""

    open: str  # free text ends here
    first: bool = False  # `open` is too common to end free text, and opens a call only where a message starts
    lead: str = ""
    call: tuple[str, ...]  # the ways to spell one, the usual one first
    syntax: Syntax = JSON
    comma: str | None = None  # None: each call has a block of its own
    close: str = ""
    gap: str = ""  # before another block

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Calls, each a name and its arguments, as the model would write them."""
        head, _, tail = self.call[0].partition(ARGUMENTS)
        texts = [
            head.replace(ID, f"call{index:05}").replace(NAME, name) + self.syntax.write(arguments) + tail
            for index, (name, arguments) in enumerate(calls)
        ]
        runs = texts if self.comma is None else [self.comma.join(texts)]
        return self.gap.join(self.open + self.lead + run + self.close for run in runs)


@dataclass(frozen=True)
class Thought:
    open: str
    close: str
    gap: str = ""  # markup that follows it


THINK = Thought("<think>", "</think>")
THOUGHTS = (
    Thought("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    Thought("<|channel>thought", "<channel|>"),
    THINK,
    Thought("[THINK]", "[/THINK]"),
)


@dataclass(frozen=True, kw_only=True)
class Form:
    signs: tuple[str, ...] = ()  # what the source of a template of this form holds
    blocks: tuple[Block, ...]  # the usual one first
    thought: Thought = THINK
    answer: str = ""  # markup that comes before an answer
    other_answers: tuple[str, ...] = ()  # other ways to spell that
    markup: tuple[str, ...] = ()  # other text that is no part of it
    header: str = ""  # a pattern for more such text, which starts as `answer` does
    ends: tuple[str, ...] = ()  # tokens that end a reply, which generation_config.json may not list
    parallel: bool = True

    @cached_property
    def tags(self) -> frozenset[str]:
        """Some tokenizers count these as special tokens. The parser and the grammar must still see them."""
        return frozenset(tag for text in self._texts() for tag in _TAG.findall(text))

    @cached_property
    def closing_tags(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(tag for block in self.blocks for tag in _TAG.findall(block.close)))

    def _texts(self) -> Iterator[str]:
        yield from (self.thought.open, self.thought.close, self.thought.gap, self.answer, *self.markup)
        for block in self.blocks:
            syntax = block.syntax
            yield from (block.open, *block.call, block.close, syntax.key or "", syntax.colon, syntax.after)
            yield from syntax.quotes


# A stray call is a JSON call of an offered tool in another tag, in a code fence or at the start of a line. Every form
# has them. These patterns come before the name and after it. Python and llguidance both read them.
_STRAY = r'[ \t\n,\[]{0,16}\{[ \t\n]{0,16}"name": ?"'
STRAY_IN_TAG, STRAY_ON_LINE = rf"<[^<> \t\n]{{1,32}}>{_STRAY}", rf"(?:```[a-z_]{{0,16}})?{_STRAY}"
STRAY_AFTER_NAME = r'",[ \t\n]{0,16}"(?:arguments|parameters)":'

_OBJECT = (
    f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}',
    f'{{"name": "{NAME}"}}',
    f'{{"arguments": {ARGUMENTS}, "name": "{NAME}"}}',
)
_HERMES = Block(open="<tool_call>", lead="\n", call=_OBJECT, close="\n</tool_call>", gap="\n")
_LIST = Block(open="<tool_call>", lead="[", call=_OBJECT, comma=", ", close="]</tool_call>", gap="\n")
_FUNCTION = Block(open="<function=", call=(f"{NAME}>\n{ARGUMENTS}</function>",), syntax=_QWEN, gap="\n")
_MISTRAL = Block(open="[TOOL_CALLS]", call=(f"{NAME}[ARGS]{ARGUMENTS}", f"{NAME}[CALL_ID]{ID}[ARGS]{ARGUMENTS}"))
_KINDS = (" <|constrain|>json", "<|constrain|>json", " json", "")
_HARMONY = tuple(
    f"{NAME}{channel}{kind}<|message|>{ARGUMENTS}" for channel in ("", "<|channel|>commentary") for kind in _KINDS
)
_CALLS, _CALL, _SEPARATOR = "<｜tool▁calls▁{}｜>", "<｜tool▁call▁{}｜>", "<｜tool▁sep｜>"  # noqa: RUF001


def _deepseek(call: str, comma: str) -> Block:
    call = _CALL.format("begin") + call + _CALL.format("end")
    return Block(open=_CALLS.format("begin"), call=(call,), comma=comma, close=_CALLS.format("end"))


# A template has the first form whose signs it holds, unless it writes a call in a way that the form cannot read.
FORMS = {
    "harmony": Form(
        signs=("<|channel|>", "commentary"),
        blocks=tuple(
            Block(open=f"{start} to=", first=not start, lead=lead, call=_HARMONY)
            for start in ("<|channel|>commentary", "<|channel|>analysis", "<|start|>assistant", "")
            for lead in ("functions.", "")
        ),
        thought=THOUGHTS[0],
        answer="<|channel|>final<|message|>",
        other_answers=tuple(f"<|channel|>final{kind}<|message|>" for kind in _KINDS[:-1]),
        markup=("<|start|>assistant", "<|end|>"),
        header=r"<\|channel\|>(?:final|commentary|analysis )[^<]{0,256}(?:<\|constrain\|>[^<]{0,32})?<\|message\|>",
        ends=("<|call|>", "<|return|>"),
        parallel=False,
    ),
    "gemma4": Form(
        signs=("<|tool_call>",),
        blocks=(Block(open="<|tool_call>", call=(f"call:{NAME}{ARGUMENTS}",), syntax=_GEMMA, close="<tool_call|>"),),
        thought=THOUGHTS[1],
        ends=("<|tool_response>",),
    ),
    "qwen3_coder": Form(
        signs=("<tool_call>", "<parameter="),
        # These models sometimes leave out the outer tag.
        blocks=(replace(_FUNCTION, open="<tool_call>", lead="\n<function=", close="\n</tool_call>"), _FUNCTION),
    ),
    "glm4.5": Form(
        signs=("</arg_key>\n",),
        blocks=(
            replace(
                _HERMES,
                lead="",
                call=(f"{NAME}\n{ARGUMENTS}",),
                syntax=replace(_GLM, colon="\n<arg_value>", after="</arg_value>\n"),
                close="</tool_call>",
            ),
        ),
    ),
    "glm4.7": Form(
        signs=("<arg_key>",),
        blocks=(Block(open="<tool_call>", call=(NAME + ARGUMENTS,), syntax=_GLM, close="</tool_call>"),),
    ),
    "lfm2": Form(
        signs=("List of tools: ",),
        blocks=(
            replace(
                _LIST, open="<|tool_call_start|>", call=(NAME + ARGUMENTS,), syntax=_PYTHON, close="]<|tool_call_end|>"
            ),
        ),
    ),
    "deepseek_v3": Form(
        signs=(_SEPARATOR, "```json"),
        blocks=(_deepseek(f"function{_SEPARATOR}{NAME}\n```json\n{ARGUMENTS}\n```", "\n"),),
    ),
    "deepseek_v3.1": Form(signs=(_SEPARATOR,), blocks=(_deepseek(NAME + _SEPARATOR + ARGUMENTS, ""),)),
    "mistral": Form(signs=("[TOOL_CALLS]", "[ARGS]"), blocks=(_MISTRAL,)),
    "mistral_list": Form(
        signs=("[TOOL_CALLS]",),
        blocks=(
            replace(
                _LIST,
                open="[TOOL_CALLS]",
                call=(*_OBJECT, f'{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{ID}"}}'),
                close="]",
            ),
        ),
    ),
    "hermes": Form(signs=("<tool_call>",), blocks=(_HERMES, _LIST)),
    "llama3": Form(
        signs=("<|start_header_id|>ipython", '"parameters": '),
        blocks=(Block(open="", call=(f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',), gap="\n"),),
        markup=("<|python_tag|>",),
        ends=("<|eom_id|>",),
    ),
    # SmolLM2's, and the one that kvfold teaches a model that has none. Allowed several calls, a small model makes up
    # the arguments that it should have waited for.
    "plain": Form(blocks=(_LIST, _HERMES), parallel=False),
}
