"""The tools of a Responses request."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pydantic import Field

from kvfold.chat.request import Json, Tool
from kvfold.server import limits
from kvfold.server.apis import base
from kvfold.server.apis.base import Body, ToolName
from kvfold.server.errors import ApiError

# Only a cloud can run these, so the model is not told of them.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")


class ToolDefinition(Body):
    """A function, a custom tool (which takes free text), or a namespace of those."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field({})
    tools: list["ToolDefinition"] = Field([], max_length=limits.MAX_TOOLS)

    @property
    def is_hosted(self) -> bool:
        return self.type.startswith(_HOSTED)

    def echoed(self) -> Json:
        return ({"description": ""} if self.type == "namespace" else {}) | self.model_dump(exclude_unset=True)

    def plain(self, name: str, note: str | None) -> Tool:
        description = "\n\n".join(filter(None, (note, self.description))) or self.description
        if self.type == "function":
            return base.function_tool(name, description, self.parameters, strict=self.strict)
        text: Json = {"type": "string", "description": "The tool's input, as plain text."}
        if isinstance(grammar := self.format.get("definition"), str):
            text["description"] += f" It must follow this grammar:\n{grammar}"
            text |= {"pattern": f"^(?:{grammar})$"} if self.format.get("syntax") == "regex" else {}
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return base.function_tool(name, description, schema, strict=False)


Named = tuple[str, ToolDefinition, ToolDefinition | None]  # the name that the model knows, a tool, and its namespace


class Reference(Body):
    """A tool by its name, or all of a namespace."""

    type: str
    name: str = ""
    namespace: str = ""


class Entry(Body):
    definition: ToolDefinition | None = None
    reference: Reference | None = None


class ToolUpdate(Body):
    add: list[Entry] = Field(default_factory=list, max_length=limits.MAX_TOOLS)
    remove: list[Reference] = Field(default_factory=list, max_length=limits.MAX_TOOLS)
    replace: list[Entry] | None = Field(default=None, max_length=limits.MAX_TOOLS)


class Toolset:
    """The tools that the model can call, as the items of a conversation add and remove them."""

    def __init__(self, declared: Iterable[ToolDefinition]) -> None:
        # By full name. A later definition takes the place of an earlier one, so that the order stays.
        self._known: dict[str, tuple[ToolDefinition, ToolDefinition | None]] = {}
        self._namespaces: defaultdict[str, set[str]] = defaultdict(set)
        self._available: set[str] = set()
        if self._add(declared) > len(self._known):
            raise ApiError("two tools have the same name", param="tools")

    def __iter__(self) -> Iterator[Named]:
        return ((name, *known) for name, known in self._known.items() if name in self._available)

    def _add(self, tools: Iterable[ToolDefinition]) -> int:
        """Returns how many definitions it read."""
        named = list(flat(tools))
        for name, tool, space in named:
            self._known[name] = tool, space
            self._available.add(name)
            if space and space.name:
                self._namespaces[space.name].add(name)
        if len(self._known) > limits.MAX_TOOLS:
            raise ApiError(f"there are {len(self._known)} tools; the limit is {limits.MAX_TOOLS}", param="tools")
        return len(named)

    def update(self, change: ToolUpdate) -> None:
        if change.replace is not None:
            self._available.clear()
        for removed in change.remove:
            self._available -= self._names(removed)
        for entry in (*(change.replace or ()), *change.add):
            self._add([entry.definition] if entry.definition else [])
            if entry.reference:
                self._available |= self._names(entry.reference)

    def _names(self, reference: Reference) -> set[str]:
        if reference.type.startswith(_HOSTED):
            return set()
        name = full_name(reference.namespace, reference.name)
        if reference.type == "namespace" and name in self._namespaces:
            return self._namespaces[name]
        if name not in self._known:
            raise ApiError(f"a configuration_update names {name!r:.200}, which no tool has as its name", param="input")
        return {name}


def flat(tools: Iterable[ToolDefinition], space: ToolDefinition | None = None) -> Iterator[Named]:
    """Each tool that the client runs."""
    for tool in tools:
        if tool.is_hosted:
            continue
        if tool.name is None or tool.type not in ("function", "custom", "" if space else "namespace"):
            raise ApiError(
                f"a tool must be a named function, custom tool or namespace: {tool.type!r:.80}", param="tools"
            )
        if tool.type == "namespace":
            yield from flat(tool.tools, tool)
        else:
            yield full_name(space.name if space else None, tool.name), tool, space


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
