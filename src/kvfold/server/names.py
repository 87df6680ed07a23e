"""The names by which clients ask for models. None is a path, and none is ever opened as one."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from kvfold.errors import KvfoldError

_CHOSEN = re.compile(r"(\w[\w.:/-]{0,127})=(.+)", re.DOTALL)
_SNAPSHOT = re.compile(r"models--([^/]+)/snapshots/([^/]{1,7})[^/]*(?:/(.+))?$")
_GGUF_END = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_ONLY_A_TAG = re.compile(r"(UD-)?([IT]?Q\d\w*|B?F(16|32))", re.IGNORECASE)


def named_models(given: Sequence[str]) -> dict[str, str]:
    """From each name to its model, for values of `--model`, which are `MODEL` or `NAME=MODEL`."""
    models: dict[str, str] = {}
    for each in given:
        chosen = None if os.path.exists(each) else _CHOSEN.fullmatch(each)
        name, source = (chosen[1], chosen[2]) if chosen else (short_name(each), each)
        if key(name) in map(key, models):
            raise KvfoldError(f"two models have the name {name}: give one of them another, as NAME=MODEL")
        models[name] = source
    return models


def is_path(source: str) -> bool:
    return source.startswith(("/", ".", "~")) or os.path.exists(source)


def short_name(source: str) -> str:
    """A model of the hub's or Ollama's has the name that it has there, and any other its file's or its folder's."""
    if not is_path(source):
        return source.removeprefix("ollama:")
    path = Path(os.path.abspath(os.path.expanduser(source)))
    stem = _GGUF_END.sub("", path.name)
    if pinned := _SNAPSHOT.search(path.as_posix()):
        return f"{pinned[1].replace('--', '/')}@{pinned[2]}" + f":{stem}" * bool(pinned[3])
    return f"{path.parent.name}:{stem}" if _ONLY_A_TAG.fullmatch(stem) else stem


def key(name: str) -> str:
    """As in Ollama, neither case nor the tag `latest` matters."""
    return name.lower().removesuffix(":latest")


def closest(asked: str, names: Iterable[str]) -> str | None:
    """The one name that is the same but for its owner."""
    wanted = key(asked)
    found = [name for name in names if f"/{key(name)}".endswith(f"/{wanted}")]
    return found[0] if len(found) == 1 else None
