"""Checked reading of a model folder's JSON files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvfold.errors import File, KvfoldError

MAX_SIZE = 2**31 - 1  # positions and token ids are int32


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if an optional file is absent."""
    if optional and not path.exists():
        return {}
    return parse_json(_bytes(path), path)


def read_list(path: Path) -> list[dict[str, Any]]:
    if not isinstance(items := _value(_bytes(path), path), list) or not all(isinstance(each, dict) for each in items):
        raise KvfoldError("cannot read ", File(path), ": it does not hold a list of JSON objects")
    return items


def parse_json(content: bytes, origin: object) -> dict[str, Any]:
    if not isinstance(fields := _value(content, origin), dict):
        raise KvfoldError("cannot read ", File(origin), ": it does not hold a JSON object")
    return fields


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise KvfoldError("cannot read ", File(path), f": {error.strerror or error}") from error


def _value(content: bytes, origin: object) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise KvfoldError("cannot read ", File(origin), f": {error}") from error


@dataclass(frozen=True)
class Config:
    """Fields read by type. A null counts as absent, and an absent field is an error unless it has a default."""

    fields: Mapping[str, Any]
    origin: str | None = "config.json"  # the file, unless the caller names it
    place: str = ""  # the words before the file in an error, such as "rope_scaling in "

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def with_defaults(self, **defaults: object) -> "Config":
        """Fill in the fields that are left out. One that is there and null stays null, as it does in transformers."""
        return replace(self, fields={**defaults, **self.fields})

    def size(self, name: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self._get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.error(name, f"it must be a whole number from {least} to {most:,}")
        return value

    def optional_size(self, name: str, *, most: int = MAX_SIZE) -> int | None:
        return self.size(name, most=most) if self.has(name) else None

    def number(self, name: str, default: float | None = None, *, may_be_zero: bool = False) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38 or (value == 0 and not may_be_zero):
            raise self.error(name, "it must be a positive number")
        return float(value)

    def numbers(self, name: str, count: int) -> tuple[float, ...]:
        values = self._get(name, None)
        if (
            not isinstance(values, list)
            or len(values) != count
            or any(type(v) not in (int, float) or not 1e-3 < v < 1e38 for v in values)
        ):
            raise self.error(name, f"it must be a list of {count} positive numbers")
        return tuple(map(float, values))

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool):
            raise self.error(name, "it must be true or false")
        return value

    def choice(self, name: str, *allowed: Any) -> Any:
        """One of the values that kvfold implements. The first is the default."""
        value = self.fields[name] if self.has(name) else allowed[0]
        if value not in allowed:
            raise self.error(name, f"kvfold implements only {', '.join(map(json.dumps, allowed))}")
        return value

    def indices(self, name: str) -> tuple[int, ...]:
        """A field that holds a whole number, a list of them, or nothing."""
        value = self._get(name, [])
        values = value if isinstance(value, list | tuple) else [value]
        if any(type(item) is not int for item in values):
            raise self.error(name, "it must be a whole number or a list of them")
        return tuple(values)

    def section(self, name: str) -> "Config":
        value = self._get(name, {})
        if not isinstance(value, Mapping):
            raise self.error(name, "it must be a JSON object")
        return Config(value, self.origin, f"{name} in {self.place}")

    def error(self, name: str, *reason: str) -> KvfoldError:
        return self._about(f" has {name}={json.dumps(self.fields.get(name), default=str):.200}: ", *reason)

    def lacks(self, name: str, *more: str) -> KvfoldError:
        return self._about(f" lacks {name}", *more)

    def _about(self, *parts: str) -> KvfoldError:
        return KvfoldError(self.place, "" if self.origin is None else File(self.origin), *parts)

    def _get(self, name: str, default: object) -> Any:
        if self.has(name):
            return self.fields[name]
        if default is None:
            raise self.lacks(name)
        return default
