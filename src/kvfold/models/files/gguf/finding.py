"""From a path, or from `owner/repo:Q4_K_M`, to a GGUF on disk. Only that file, or split set, is downloaded."""

import os
import re
from contextlib import suppress
from pathlib import Path

from kvfold.errors import File, KvfoldError, Option
from kvfold.models.files.gguf.names import models_among, parts_of, tag_of, tagged
from kvfold.models.files.hub import download, files_in, known_files, list_files, snapshots, without_host
from kvfold.models.files.source import Source
from kvfold.models.progress import Progress

_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+):(.+)")


def find_gguf(source: Source, revision: str | None, progress: Progress | None) -> Path | None:
    """The file that `source` names, or None if it does not name a GGUF."""
    if not isinstance(source, str | os.PathLike) or not isinstance(revision, str | None):
        return None
    path = Path(os.path.expanduser(source))
    if isinstance(source, str) and not os.path.exists(path) and (named := _ON_HUB.fullmatch(without_host(source))):
        return _fetch(named[1], named[2], revision, progress)
    if os.path.isdir(path) or not (path.suffix.lower() == ".gguf" or _starts_as_gguf(path)):
        return None
    if not os.path.isfile(path):
        raise KvfoldError("there is no file ", File(source), ": one on the hub is named as owner/repo:Q4_K_M")
    if revision is not None:
        raise KvfoldError(Option("revision"), f" {revision!r} applies to hub names, but ", File(source), " is a file")
    return path


def _starts_as_gguf(path: Path) -> bool:
    """Ollama names its files by their hashes alone."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(4) == b"GGUF"
    return False


def _fetch(repo: str, tag: str, revision: str | None, progress: Progress | None) -> Path:
    """The path of the first file. The network is used only for what the cache lacks."""
    if cached := _cached(repo, tag, revision):
        snapshot, name = cached
        if all((snapshot / part).exists() for part in parts_of(name)):
            return snapshot / name
        revision = snapshot.name  # the rest of a set must come from the same commit
    sizes = list_files(repo, revision)
    found = tagged(tag, sizes)
    if not found:
        choices = ", ".join(dict.fromkeys(map(tag_of, models_among(sizes)))) or "none at all"
        raise KvfoldError(f"{repo} has no GGUF file for {tag}: it has {choices}")
    if len(found) > 1:
        raise KvfoldError(f"{repo} has several files for {tag}: put one after the colon, of {', '.join(found)}")
    parts = parts_of(found[0])
    if missing := [part for part in parts if part not in sizes]:
        raise KvfoldError(f"{repo} lacks {missing[0]}, a part of its split set")
    return download(repo, revision, {part: sizes[part] for part in parts}, progress)[0]


def _cached(repo: str, tag: str, revision: str | None) -> tuple[Path, str] | None:
    """A snapshot that holds some or all of the model, and the name of its first file."""
    for snapshot in snapshots(repo, revision):
        files = files_in(snapshot)
        if len(found := tagged(tag, files)) != 1:
            continue
        # A cached UD-Q4_K_M must not stand in for a Q4_K_M that the repository has too.
        exact = tag.lower() in (found[0].lower(), tag_of(found[0]).lower())
        if exact or tagged(tag, known_files(repo, snapshot.name, files[0]) or files) == found:
            return snapshot, found[0]
    return None
