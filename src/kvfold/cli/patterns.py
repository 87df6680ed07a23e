"""Patterns of paths, as globs and .gitignore files write them. A walk matches them a name at a time."""

import glob
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path


@dataclass(frozen=True)
class Pattern:
    """What the rest of a path must match: any of `ways`, each with a pattern for each name, or `**` for any names."""

    ways: frozenset[tuple[str, ...]]

    @classmethod
    def of(cls, *parts: str) -> "Pattern":
        return cls(frozenset([parts]))

    @property
    def matched(self) -> bool:
        return any(set(way) <= {"**"} for way in self.ways)

    def after(self, name: str, *, hidden: bool = False) -> "Pattern":
        """What is left to match below `name`. As in a shell, a hidden name needs a pattern that starts with a dot."""
        ways = set()
        for way in self.ways:
            for index, part in enumerate(way):
                if fnmatchcase(name, part) and (part.startswith(".") or not hidden):
                    ways.add(way[index if part == "**" else index + 1 :])
                if part != "**":  # which can also match no name at all
                    break
        return Pattern(frozenset(ways))


@dataclass(frozen=True)
class _Rule:
    pattern: Pattern
    ignores: bool  # false for an exception, which starts with `!`
    only_folders: bool


@dataclass(frozen=True)
class Ignores:
    """What git ignores in one folder.

    Of the libraries for this, rignore fails on names that are not UTF-8, and pathspec keeps files that git ignores.
    """

    rules: tuple[_Rule, ...]  # the last that matches wins

    @classmethod
    def at(cls, folder: Path) -> "Ignores":
        """Outside a repository the folder's own .gitignore still counts, and those of the folders above it do not."""
        top = next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), folder)
        config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
        personal = _ask_git(top, "config", "--path", "core.excludesFile") or config / "git/ignore"
        local = _ask_git(top, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
        ignores = cls(tuple(rule for name in (personal, local, ".gitignore") for rule in _read(top / name)))
        for part in folder.relative_to(top).parts:
            top /= part
            ignores = ignores.inside(top)
        return ignores

    def inside(self, folder: Path) -> "Ignores":
        """The rules in one of this folder's own folders."""
        if os.path.exists(folder / ".git"):
            return Ignores.at(folder)
        rules = (_Rule(rule.pattern.after(folder.name), rule.ignores, rule.only_folders) for rule in self.rules)
        return Ignores((*(rule for rule in rules if rule.pattern.ways), *_read(folder / ".gitignore")))

    def match(self, name: str, *, is_folder: bool) -> bool:
        rules = (rule for rule in reversed(self.rules) if is_folder or not rule.only_folders)
        return next((rule.ignores for rule in rules if rule.pattern.after(name).matched), False)


def _read(path: Path) -> list[_Rule]:
    lines = path.read_text("utf-8-sig", "surrogateescape").split("\n") if os.path.isfile(path) else []
    return [_rule(line) for line in lines if line.strip() and not line.startswith("#")]


def _rule(line: str) -> _Rule:
    """One line of a .gitignore, as `git help gitignore` defines it."""
    text = re.sub(
        r"\\(.)", lambda escape: "[ ]" if escape[1] == " " else glob.escape(escape[1]), line.removeprefix("!")
    )
    text = text.rstrip(" ").replace("[^", "[!")
    parts = text.strip("/").split("/")
    if "/" not in text.rstrip("/"):  # a bare name matches at any depth
        parts.insert(0, "**")
    if parts[-1] == "**":  # what is in a folder, but not the folder
        parts.append("*")
    return _Rule(Pattern.of(*parts), not line.startswith("!"), text.endswith("/"))


def _ask_git(folder: Path, *arguments: str) -> str:
    """One line, or nothing if git has no answer or is not installed."""
    with suppress(OSError):
        return os.fsdecode(subprocess.run(["git", *arguments], cwd=folder, capture_output=True).stdout).rstrip("\n")
    return ""
