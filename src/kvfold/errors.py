"""The errors that kvfold raises.

A message is given in parts. A part that names an option or a file has a type of its own, so a caller can ask what an
error is about, and can spell those parts its own way without searching the prose.
"""

from collections.abc import Callable


class Option(str):
    """A keyword of the Python API, such as `kv_memory`. The command line spells it as a flag."""

    name: str
    value: str | None

    def __new__(cls, name: str, value: str | None = None) -> "Option":
        option = super().__new__(cls, name if value is None else f"{name}={value!r}")
        option.name, option.value = name, value
        return option


class File(str):
    """The path or the name of a file or a folder."""


class Detail(str):
    """A clause that a summary can leave out, such as the list of all that kvfold does read."""


class KvfoldError(Exception):
    """Base of every error raised for bad input or a bad file. The message names the cause.

    To add to another error's message and keep its fields, pass on its parts: `KvfoldError("...: ", *error.args)`.
    """

    def __str__(self) -> str:
        return self.spell(str)

    def spell(self, part: Callable[[str], str]) -> str:
        """The message, with each part as the function writes it."""
        return "".join(map(part, self.args))

    @property
    def option(self) -> str | None:
        """The keyword that the error is about, if any."""
        return next((part.name for part in self.args if isinstance(part, Option)), None)

    @property
    def file(self) -> str | None:
        """The file or folder that the error is about, if any."""
        return next((str(part) for part in self.args if isinstance(part, File)), None)


class ContextLengthError(KvfoldError):
    """A request is longer than the context, or than the cache's memory can hold."""

    def __init__(self, *parts: str, lengths: tuple[int, int] | None = None) -> None:
        super().__init__(*parts)
        self.lengths = lengths  # in tokens: the prompt, and the longest that would be taken


class SchemaError(KvfoldError):
    """A reply cannot be held to a JSON schema."""

    def __init__(self, *parts: str, param: str | None = None) -> None:
        super().__init__(*parts)
        self.param = param  # "tools" or "response_format"
