"""The folder of stored pages, as a set of files: listing, trimming and clearing. Nothing here imports PyTorch.

    kv_dir/<namespace>/about.json         what computed this namespace's pages, and the model's names
    kv_dir/<namespace>/<name>.page        one page of one cache group
    kv_dir/<namespace>/<name>.snapshot    one recurrent group's state at the end of a page
    kv_dir/<namespace>/<name>.branch      says that prompts branch at that snapshot
    kv_dir/<namespace>/<name>.image       what a tower made of one view of an image: float32 [tokens, hidden]

A file's time of modification is its last use. Other processes may add or remove files at any moment. Files that do not
have these names are never touched.
"""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ABOUT = "about.json"
_SUFFIXES = ".page", ".snapshot", ".branch", ".image", ".partial"
PAGE_SUFFIX, SNAPSHOT_SUFFIX, BRANCH_SUFFIX, IMAGE_SUFFIX, PARTIAL_SUFFIX = _SUFFIXES
NAMESPACE_DIGITS = 32

_NAMESPACE = re.compile(f"[0-9a-f]{{{NAMESPACE_DIGITS}}}")
_ABANDONED_NS = 60 * 10**9  # a partial file this old has lost its writer
_LEFT_FREE = 2 * 10**9  # bytes of the disk, or a tenth of a small one


@dataclass(frozen=True)
class Namespace:
    """The pages of one model in one set of formats."""

    path: Path
    about: dict[str, Any]  # empty if the description cannot be read
    pages: int
    snapshots: int
    bytes: int
    last_used: float  # seconds since the epoch

    @property
    def anonymous(self) -> bool:
        """Whether its description is too damaged to say whose it is."""
        return not names_in(self.about)

    def is_of(self, model: str) -> bool:
        """Whether a hub name or a path, which need not exist any more, leads to this namespace's model."""
        path = os.path.expanduser(model)
        return not names_in(self.about).isdisjoint((model, os.path.abspath(path), os.path.realpath(path)))


def model_label(model: object) -> str:
    """What a namespace calls its model: a hub name, or an absolute path."""
    path = os.path.expanduser(str(model))
    return os.path.abspath(path) if os.path.exists(path) else str(model)


def model_names(label: str) -> set[str]:
    """A label, and for a path also where its links lead now."""
    return {label, os.path.realpath(label)} if os.path.exists(label) else {label}


def read_about(namespace: Path) -> dict[str, Any]:
    """A namespace's description, or nothing if it cannot be read."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(about := json.loads((namespace / ABOUT).read_bytes()), dict):
            return about
    return {}


def names_in(about: dict[str, Any]) -> set[str]:
    """Every name under which a namespace's model was opened, or none if the description is damaged."""
    if not isinstance(label := about.get("model"), str):
        return set()
    if isinstance(names := about.get("names"), list):
        return {label, *(name for name in names if isinstance(name, str))}
    return model_names(label)  # the first release kept only the label


def list_namespaces(root: Path) -> list[Namespace]:
    """The namespaces under `root`, the most recently used first."""
    namespaces = []
    for path in _namespace_paths(root):
        files = list(_files(path))
        pages, snapshots = (sum(file[2].endswith(kind) for file in files) for kind in (PAGE_SUFFIX, SNAPSHOT_SUFFIX))
        size, used = sum(file[1] for file in files), max((file[0] for file in files), default=0)
        namespaces.append(Namespace(path, read_about(path), pages, snapshots, size, used / 1e9))
    return sorted(namespaces, key=lambda namespace: -namespace.last_used)


def clear(namespace: Namespace) -> None:
    """Remove a namespace. An engine that is using it recomputes what it needs."""
    for _, _, name in list(_files(namespace.path)):
        Path(name).unlink(missing_ok=True)
    (namespace.path / ABOUT).unlink(missing_ok=True)
    with suppress(OSError):  # an engine has just written to it, or it holds someone's own files
        namespace.path.rmdir()


def trim(root: Path, size: int) -> None:
    """Remove abandoned files, and the least recently used ones beyond `size` bytes."""
    files = sorted(file for namespace in _namespace_paths(root) for file in _files(namespace))
    total, long_ago = sum(file[1] for file in files), time.time_ns() - _ABANDONED_NS
    for used, length, name in files:
        if used < long_ago if name.endswith(PARTIAL_SUFFIX) else total > size:
            Path(name).unlink(missing_ok=True)
            total -= length


def stored_bytes(root: Path) -> int:
    return sum(file[1] for namespace in _namespace_paths(root) for file in _files(namespace))


def spare_bytes(root: Path) -> int:
    """What can be written before the disk is too full for other programs. It is negative if the disk already is."""
    disk = shutil.disk_usage(root)
    if not disk.total:  # some network and FUSE file systems give no figures
        return sys.maxsize
    return disk.free - min(_LEFT_FREE, disk.total // 10)


def _namespace_paths(root: Path) -> list[Path]:
    try:
        paths = [path for path in root.iterdir() if _NAMESPACE.fullmatch(path.name)]
    except FileNotFoundError:
        return []
    return [path for path in paths if path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)]


def _files(namespace: Path) -> Iterator[tuple[int, int, str]]:
    """The (last use in nanoseconds, size, path) of each file but the description."""
    with suppress(FileNotFoundError), os.scandir(namespace) as entries:
        for entry in entries:
            if entry.name.endswith(_SUFFIXES) and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    yield status.st_mtime_ns, status.st_size, entry.path
