"""A JSON schema without its references and combinations: for each value, the shapes that it may take.

A shape has one type. It is made from all the parts of the schema that apply to the value at once, and each of their
keywords for that type either constrains it or is named in `lost`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from kvfold.chat.request import Json
from kvfold.chat.schemas import fits, json_rule, rule_error

MAX_COUNT = 1 << 20  # a higher limit on characters or items is lowered to this
_EXACT = 10**15  # llguidance reads a bound as a float, and is exact up to here

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_UNENFORCED = {
    "array": ("contains", "uniqueItems", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "propertyNames", "unevaluatedProperties"),
}
_ABOUT_OTHERS = {"additionalProperties", "patternProperties", "propertyNames"}


@dataclass(eq=False)
class Value:
    """One place in a JSON text."""

    nodes: Sequence[Any]  # the schemas that it must obey
    shapes: list["Shape"] = field(default_factory=list)

    def admits(self, data: Any, known: dict[tuple[int, int], bool] | None = None) -> bool:
        known = {} if known is None else known
        if (key := (id(self), id(data))) not in known:
            known[key] = any(shape.admits(data, known) for shape in self.shapes)
        return known[key]


@dataclass(eq=False)
class Shape:
    type: str
    listed: list[Any] | None = None  # the only scalars that it may be
    lost: list[str] = field(default_factory=list)  # keywords that it is not held to
    least: int = 0  # characters, items or properties
    most: int | None = None
    low: tuple[Any, bool] | None = None  # a number's bound, and whether that is excluded
    high: tuple[Any, bool] | None = None
    checks: list[Json] = field(default_factory=list)  # each a pattern, a format or a multiple
    prefix: list[Value] = field(default_factory=list)
    items: Value | None = None  # those after the prefix
    members: dict[str, Value] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    others: dict[str | None, Value] = field(default_factory=dict)  # by the one pattern that the key matches, if any
    closed: bool = False  # it lists properties and says nothing of others, which a model is then not to make up

    @property
    def children(self) -> list[Value]:
        others = () if self.closed else self.others.values()
        return [*self.prefix, *filter(None, [self.items]), *self.members.values(), *others]

    def member(self, key: str) -> Value | None:
        """None if the key is not listed and matches several patterns."""
        if key in self.members:
            return self.members[key]
        patterns = [pattern for pattern in self.others if pattern is not None and fits(key, {"pattern": pattern})]
        return None if patterns[1:] else self.others.get(patterns[0] if patterns else None)

    def admits(self, data: Any, known: dict[tuple[int, int], bool] | None = None) -> bool:
        if not has_type(data, self.type) or (self.listed is not None and data not in self.listed):
            return False
        if self.type in _COUNTED and not self.least <= len(data) <= (len(data) if self.most is None else self.most):
            return False
        if self.type == "array":
            places = zip([*self.prefix, *[self.items] * len(data)], data, strict=False)
            return all(value and value.admits(item, known) for value, item in places)
        if self.type == "object":
            values = [self.members.get(key) if self.closed else self.member(key) for key in data]
            pairs = zip(values, data.values(), strict=True)
            return data.keys() >= {*self.required} and all(value and value.admits(item, known) for value, item in pairs)
        if self.type == "string":
            return all(fits(data, check) for check in self.checks)
        above = self.low is None or self.low <= (data, False)
        below = self.high is None or (data, self.high[1]) <= (self.high[0], False)
        return above and below and all(Fraction(str(data)) % Fraction(str(c["multipleOf"])) == 0 for c in self.checks)

    def schema(self) -> Json:
        """A number or a string as llguidance takes it. A bound that it cannot read exactly is moved inward."""
        schema: Json = {"type": self.type} | ({"allOf": self.checks} if self.checks else {})
        for bound, sign, keywords in ((self.low, 1, _BOUNDS[::2]), (self.high, -1, _BOUNDS[1::2])):
            if bound is not None:
                limit, excluded = max(sign * bound[0], -_EXACT), bound[1]
                if 0 < abs(limit) < 1 / _EXACT:
                    limit, excluded = max(0, math.copysign(1 / _EXACT, limit)), False
                schema[keywords[excluded]] = sign * limit
        if self.type == "string":
            schema |= {"minLength": self.least} | ({} if self.most is None else {"maxLength": self.most})
        return schema

    def integers(self) -> tuple[int | None, int | None]:
        """The least and the greatest that its bounds allow."""
        low, high = self.low, self.high
        return (
            None if low is None else math.floor(low[0]) + 1 if low[1] else math.ceil(low[0]),
            None if high is None else math.ceil(high[0]) - 1 if high[1] else math.floor(high[0]),
        )


def has_type(data: Any, name: str) -> bool:
    if type(data) is float:
        return math.isfinite(data) and (name == "number" or (name == "integer" and data.is_integer()))
    kinds = {"string": str, "integer": int, "number": int, "boolean": bool, "array": list, "object": dict}
    return type(data) is kinds.get(name, type(None))


class ShapeMaker:
    """Makes the shape of one type that obeys all of `parts`. `value` gives the place that obeys some schemas."""

    def __init__(self, name: str, parts: Sequence[Json], value: Callable[[Sequence[Any]], Value]) -> None:
        self._shape, self._parts, self._value = Shape(name), parts, value

    def make(self) -> Shape:
        shape = self._shape
        for keyword in ("if", "$dynamicRef", "$recursiveRef", *_UNENFORCED.get(shape.type, ())):
            idle: object = False if keyword == "uniqueItems" else {}
            shape.lost += (keyword for part in self._parts if part.get(keyword, idle) != idle)
        if counted := _COUNTED.get(shape.type):
            shape.least = int(max(self._each(f"min{counted}", lambda n: _is_count(n) and n < MAX_COUNT), default=0))
            most = min(self._each(f"max{counted}", _is_count), default=None)
            shape.most = None if most is None else min(int(most), MAX_COUNT)
        if shape.type == "object":
            self._object()
        elif shape.type == "array":
            self._array()
        elif shape.type == "string":
            self._checks("pattern", "format")
        elif shape.type in ("integer", "number"):
            self._number()
        return shape

    def _each(self, keyword: str, good: Callable[[Any], bool], parts: Sequence[Json] | None = None) -> Iterator[Any]:
        for part in parts or self._parts:
            if keyword in part and good(part[keyword]):
                yield part[keyword]
            elif keyword in part:
                self._shape.lost.append(keyword)

    def _checks(self, *keywords: str) -> None:
        for keyword in keywords:
            given = self._each(keyword, lambda each: _is_enforced(self._shape.type, keyword, each))  # noqa: B023
            self._shape.checks += ({keyword: each} for each in given)

    def _number(self) -> None:
        found = []
        for keyword, exclusive in (_BOUNDS[::2], _BOUNDS[1::2]):
            bounds = []
            for part in self._parts:
                flag = part.get(exclusive)  # Draft 4 has a Boolean here
                bounds += [(bound, flag is True) for bound in self._each(keyword, _is_number, [part])]
                if not isinstance(flag, bool):
                    bounds += [(bound, True) for bound in self._each(exclusive, _is_number, [part])]
            found.append(bounds)
        self._shape.low = max(found[0], default=None)
        self._shape.high = min(found[1], key=lambda bound: (bound[0], not bound[1]), default=None)
        self._checks("multipleOf")

    def _array(self) -> None:
        lists: list[tuple[list[Any], Any]] = []
        for part in self._parts:
            first, rest = ("items", "additionalItems") if type(part.get("items")) is list else ("prefixItems", "items")
            lists.append((next(self._each(first, _is(list), [part]), []), part.get(rest, True)))
        for index in range(max((len(prefix) for prefix, _ in lists), default=0)):
            self._shape.prefix.append(self._value([each[index] if each[index:] else rest for each, rest in lists]))
        self._shape.items = self._value([rest for _, rest in lists])

    def _object(self) -> None:
        shape = self._shape
        maps: list[tuple[Json, dict[Any, Any], Any]] = []
        for part in self._parts:
            patterns = next(self._each("patternProperties", _has_patterns, [part]), None)
            # Without its patterns, a part's rule for other keys would shut out those that the patterns let in.
            other = True if patterns is None and "patternProperties" in part else part.get("additionalProperties", True)
            maps.append((next(self._each("properties", _is(dict), [part]), {}), patterns or {}, other))
        shape.required = [*{str(key): None for keys in self._each("required", _is(list)) for key in keys}]
        for key in dict.fromkeys([*(key for listed, _, _ in maps for key in listed), *shape.required]):
            nodes = []
            for listed, patterns, other in maps:
                own = [listed[key]] if key in listed else []
                own += [node for pattern, node in patterns.items() if fits(key, {"pattern": pattern})]
                nodes += own or [other]
            shape.members[key] = self._value(nodes)
        for pattern in (None, *(pattern for _, patterns, _ in maps for pattern in patterns)):
            shape.others[pattern] = self._value([patterns.get(pattern, other) for _, patterns, other in maps])
        silent = not any(part.keys() & _ABOUT_OTHERS or part.get("unevaluatedProperties") for part in self._parts)
        shape.closed = silent and any(listed for listed, _, _ in maps) and shape.least <= len(shape.members)


def _is(kind: type) -> Callable[[Any], bool]:
    return lambda given: isinstance(given, kind)


def _is_number(given: Any) -> bool:
    return has_type(given, "number")


def _is_count(given: Any) -> bool:
    return has_type(given, "integer") and given >= 0


def _is_enforced(name: str, keyword: str, given: Any) -> bool:
    if keyword == "multipleOf" and not (_is_number(given) and given > 0):
        return False
    return not rule_error(json_rule({"type": name, keyword: given}))


def _has_patterns(given: Any) -> bool:
    return isinstance(given, dict) and all(_is_enforced("string", "pattern", pattern) for pattern in given)
