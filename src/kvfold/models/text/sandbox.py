"""Runs a chat template, which is a program from a model's files, with transformers' settings and within limits."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from kvfold.errors import KvfoldError

SECONDS, SECONDS_A_MESSAGE = 2.0, 0.001  # of its own thread's CPU time, so that a busy machine does not count
MAX_CHARACTERS = 1 << 28  # in any one value, and in all that it writes


class RunawayTemplateError(KvfoldError):
    """A template has passed a limit, as opposed to refusing a chat."""


def run_template(source: str, variables: Mapping[str, Any]) -> str:
    meter = _METER.set(
        _Meter(SECONDS + SECONDS_A_MESSAGE * (len(variables["messages"]) + len(variables["tools"] or ())))
    )
    try:
        return _compile(source).render(variables)
    except RunawayTemplateError:
        raise
    except Exception as error:  # a template can fail as any program does
        raise KvfoldError(f"the model's chat template failed: {error}") from error
    finally:
        _METER.reset(meter)


def literal_text(source: str) -> str:
    """Every string that a template holds. One that does not parse has none, and fails when it is run."""
    try:
        tree = _SANDBOX.parse(source)
    except (TemplateError, RecursionError):
        return ""
    constants = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    return "\0".join([*(node.data for node in tree.find_all(nodes.TemplateData)), *constants])


class _Meter:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadline, self.written = seconds, time.thread_time() + seconds, 0

    def check(self, size: int = 0) -> None:
        if max(size, self.written) > MAX_CHARACTERS:
            raise RunawayTemplateError(f"the model's chat template makes more than {MAX_CHARACTERS:,} characters")
        if time.thread_time() > self._deadline:
            raise RunawayTemplateError(f"the model's chat template was stopped after {self._seconds:.0f} seconds")


_METER: ContextVar[_Meter] = ContextVar("meter")


def _checked(value: Any) -> Any:
    _METER.get().check(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _each_checked(items: Iterable[Any]) -> Iterator[Any]:
    return map(_checked, items)


def _written(value: Any) -> Any:
    _METER.get().written += len(value) if isinstance(value, str) else 1
    return _checked(value)


class _Sandbox(ImmutableSandboxedEnvironment):
    """All that can repeat or grow without bound passes the meter: loops, calls, filters and operators."""

    intercepted_binops = frozenset({"+", "*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        return _checked(super().call(context, function, *args, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+":  # these are checked beforehand, since one of them can fill the memory
            for value, count in ((left, right), (right, left)):
                if isinstance(count, int) and isinstance(value, str | list | tuple):
                    _METER.get().check(8 * len(value) * count)
            if isinstance(left, int) and isinstance(right, int):
                bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
                _METER.get().check(bits << 12)
        return _checked(super().call_binop(context, operator, left, right))


class _Metering(NodeTransformer):
    """Adds the checks for which Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **keywords: Any) -> nodes.Node:
        super().generic_visit(node)  # it changes the node in place
        if isinstance(node, nodes.For):
            node.iter = _through("each_checked", node.iter)
        return _through("checked", node) if isinstance(node, nodes.Concat | nodes.Filter) else node


def _through(name: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to pass its body through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, finalize=_written, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.filters |= {"tojson": _to_json, "checked": _checked, "each_checked": _each_checked}
_SANDBOX.globals["raise_exception"] = _refuse


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    return _SANDBOX.from_string(_Metering().visit(_SANDBOX.parse(source)).set_environment(_SANDBOX))
