"""A chat to reply to, whichever way it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from kvfold.errors import KvfoldError

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json | None  # a JSON schema
    shown: Json  # what the template is given
    strict: bool = False  # a schema that cannot be enforced in full is an error

    @classmethod
    def read(cls, tool: object) -> Self:
        """From OpenAI's {"type": "function", "function": {...}}, or from the inner object alone."""
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(tool, Mapping) or not isinstance(function, Mapping):
            raise KvfoldError(f"a tool must be a dict that describes a function, not {tool!r:.80}")
        name, parameters = function.get("name"), function.get("parameters")
        if not isinstance(name, str) or not name or not isinstance(parameters, dict | None):
            raise KvfoldError(f"a tool needs a name, and a JSON schema as its parameters: {function!r:.80}")
        return cls(name, parameters, dict(tool), function.get("strict") is True)


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]  # in OpenAI's shape, which is the one that templates read
    tools: Sequence[Tool] = ()  # all that the prompt describes
    chosen: frozenset[str] = frozenset()  # the only ones that may be called; empty for all
    must_call: bool = False
    parallel: bool = True  # a reply may hold several calls
    schema: Json | None = None  # that the answer must follow
    strict: bool = False  # as for a tool, of `schema`
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continued: bool = False  # the reply goes on from the last message
    think: bool | str | None = None  # whether to think, or an effort such as "low"; None leaves it to the template
    thinking_budget: int | None = None  # the most tokens that a thought may take
    now: datetime | None = None  # for a template that prints the date; None is the present

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if not self.chosen or tool.name in self.chosen]

    @property
    def constrained(self) -> bool:
        """Whether the caller has been promised a reply of a certain shape."""
        narrowed = self.must_call or self.chosen or not self.parallel or any(tool.strict for tool in self.tools)
        return self.schema is not None or bool(self.tools and narrowed)
