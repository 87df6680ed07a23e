"""The tools of a Responses request."""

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


def flat(
    tools: Iterable[ToolDefinition], space: ToolDefinition | None = None
) -> Iterator[tuple[str, ToolDefinition, ToolDefinition | None]]:
    """Each tool that the client runs, with the name that the model knows it by, and its namespace."""
    for tool in tools:
        if tool.type.startswith(_HOSTED):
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
