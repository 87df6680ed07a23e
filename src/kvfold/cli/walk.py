"""The files in a folder, or those that a glob matches. One walk finds both, so both leave out the same files."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from kvfold.cli.patterns import Ignores, Pattern


def walk(source: Path) -> Iterator[tuple[Path, str | None]]:
    """Each path that matches, in no order, with the kind of thing that it is if it is to be skipped.

    A folder that matches stands for all that is in it. Links are not followed: one could lead out of the folder, to a
    file that git ignores, or in a circle.
    """
    start = next(each for each in (source, *source.parents) if not is_glob(each))
    if not os.path.isdir(start):
        return
    root = start.resolve()
    folders = [(root, Ignores.at(root), Pattern.of(*source.relative_to(start).parts, "**"))]
    while folders:
        folder, ignores, pattern = folders.pop()
        for path in folder.iterdir():
            is_folder = os.path.isdir(path)
            if path.name == ".git" or not _matches(pattern.after(path.name), is_folder):
                continue
            rest = pattern.after(path.name, hidden=path.name.startswith("."))
            kind = _why_skipped(path, ignores, is_folder) if _matches(rest, is_folder) else f"hidden {_noun(is_folder)}"
            if is_folder and kind is None:
                folders.append((path, ignores.inside(path), rest))
            else:
                yield start / path.relative_to(root), kind


def is_glob(path: Path) -> bool:
    """A path that exists is taken as it is, whatever its name."""
    return not os.path.lexists(path) and glob.escape(str(path)) != str(path)


def _matches(rest: Pattern, is_folder: bool) -> bool:
    """A file must end the pattern, but a folder need only begin it."""
    return bool(rest.ways) if is_folder else rest.matched


def _why_skipped(path: Path, ignores: Ignores, is_folder: bool) -> str | None:
    if os.path.islink(path):
        return "link"
    if ignores.match(path.name, is_folder=is_folder):
        return f"git-ignored {_noun(is_folder)}"
    if is_folder:
        return None if os.access(path, os.R_OK | os.X_OK) else "unreadable folder"
    return None if os.path.isfile(path) else "special file"  # a pipe would never end


def _noun(is_folder: bool) -> str:
    return "folder" if is_folder else "file"
