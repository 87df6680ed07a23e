"""The options that commands share, each declared once.

A command takes single ones by their aliases (`model: Model = DEFAULT_MODEL`), or a whole group by naming a parameter
of a dataclass type (`options: LlmOptions`).
"""

import inspect
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_cache_path
from typer import Option

from kvfold.errors import KvfoldError
from kvfold.formats.catalog import KV_FORMATS, kv_format
from kvfold.formats.weight_format import WEIGHT_FORMATS, weight_format

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def option(panel: str, metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **settings)


Model = Annotated[
    str,
    option("Model", "NAME", "A hub name, a folder, a GGUF file, OWNER/REPO:Q4_K_M, or ollama:NAME.", "--model", "-m"),
]
Revision = Annotated[str | None, option("Model", "REF", "A branch, tag or commit on the hub.", "--revision")]
Weights = Annotated[
    str | None,
    option("Model", "FORMAT", f"{', '.join(WEIGHT_FORMATS)}.", show_default="int8, or as the model was converted"),
]
Device = Annotated[str, option("Model", "NAME", "auto, cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, option("Model", "N", "CPU threads.", show_default="the cores available")]
KvDir = Annotated[
    Path | None,
    option("Cache", "FOLDER", "Where prefixes are kept across runs.", show_default="the user's cache folder"),
]


def default_kv_dir() -> Path:
    """Where the commands keep pages unless told otherwise."""
    return user_cache_path("kvfold") / "pages"


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The arguments of `kvfold.LLM` besides the model."""

    revision: Revision = None
    weights: Weights = None
    device: Device = "auto"
    threads: Threads = None
    kv: Annotated[str, option("Cache", "FORMAT", f"{', '.join(KV_FORMATS)}.")] = "int8"
    max_context: Annotated[
        int | None, option("Cache", "TOKENS", "The longest sequence.", show_default="the model's limit")
    ] = None
    kv_memory: Annotated[str | None, option("Cache", "SIZE", "A hard cap on the cache's memory, such as 2GB.")] = None
    kv_dir: KvDir = None
    kv_dir_size: Annotated[str | None, option("Cache", "SIZE", "A cap on that folder.", show_default="8GB")] = None
    no_kv_dir: Annotated[bool, option("Cache", "", "Keep nothing on disk.", "--no-kv-dir")] = False
    speculate: Annotated[str, option("Speculation", "KIND", "auto, off, ngram, self, or draft with --draft-model.")] = (
        "auto"
    )
    draft_model: Annotated[str | None, option("Speculation", "NAME", "The smaller model that drafts.")] = None

    def __post_init__(self) -> None:
        # Checked here as well as in the engine, so that a slip is reported before PyTorch has loaded.
        kv_format(self.kv)
        if self.weights is not None:
            weight_format(self.weights)
        if self.no_kv_dir and self.kv_dir is not None:
            raise KvfoldError("--kv-dir and --no-kv-dir contradict each other: give one of them")

    def arguments(self) -> dict[str, Any]:
        """Plain values for `kvfold.LLM(**arguments)`."""
        arguments = asdict(self)
        arguments["kv_dir"] = None if arguments.pop("no_kv_dir") else str(self.kv_dir or default_kv_dir())
        arguments["speculate"] = None if self.speculate == "off" else self.speculate
        return arguments


@dataclass(frozen=True, kw_only=True)
class _OneModel:
    model: Model = DEFAULT_MODEL


@dataclass(frozen=True, kw_only=True)
class LlmOptions(EngineOptions, _OneModel):
    """The arguments of `kvfold.LLM`. The model comes first, in the help too."""


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """Keywords of `LLM.chat`."""

    think: Annotated[
        bool | None,
        option("Thinking", "", "Whether to think before answering.", "--think/--no-think", show_default="the model's"),
    ] = None
    thinking_budget: Annotated[int | None, option("Thinking", "N", "The most tokens of thought.", min=0)] = None


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer should see it: each parameter of a dataclass type is replaced by that class's fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    parameters = [each for name, each in own.items() if name not in groups]
    parameters += [each for group in groups.values() for each in inspect.signature(group).parameters.values()]

    @wraps(command)
    def expanded(**values: Any) -> None:
        # A shell leaves the tilde of --flag=~/name as it is.
        values |= {name: Path(os.path.expanduser(value)) for name, value in values.items() if isinstance(value, Path)}
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    expanded.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded
