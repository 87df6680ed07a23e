"""Works out `$ref`, `allOf`, `anyOf`, `oneOf`, `not` and `enum`, so that a schema becomes values and their shapes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from kvfold.chat import schemas
from kvfold.chat.request import Json, Tool
from kvfold.chat.shapes import Shape, ShapeMaker, Value
from kvfold.errors import SchemaError

MAX_STEPS = 200_000  # alternatives multiply, so the work on one schema has a limit
MAX_LEVELS = 512

_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_NAMES = (("$id", ""), ("$anchor", "#"))
_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


@dataclass(frozen=True)
class Expansion:
    top: Value  # every shape that can be reached from it allows some value
    lost: tuple[str, ...]  # the keywords that are not enforced


@lru_cache(maxsize=1024)  # an agent sends the same tools at every turn
def expand(schema: str, *, arguments: bool) -> Expansion:
    """`schema` is JSON. `arguments`: it is a tool's, and so is of an object."""
    root = json.loads(schema)
    schemas.check_size(root)
    return _Expander(root).expand(arguments)


def arguments_of(tool: Tool | None) -> Value:
    """What a tool's calls are held to, which is any object if its schema is broken."""
    try:
        return expand(parameters_of(tool) if tool else "{}", arguments=True).top
    except SchemaError:
        return expand("{}", arguments=True).top


def parameters_of(tool: Tool) -> str:
    return json.dumps(tool.parameters or {"properties": {}})


@dataclass(frozen=True)
class _Branch:
    """One choice from each of a value's unions."""

    parts: tuple[Json, ...] = ()  # it obeys all of these
    rivals: tuple[tuple[str, Any], ...] = ()  # and none of these, each with the keyword that says so
    lost: tuple[str, ...] = ()


class _Expander:
    def __init__(self, root: Json) -> None:
        self._root, self._steps = root, 0
        self._values: dict[frozenset[int], Value] = {}
        self._made: dict[Value, list[tuple[Shape, _Branch]]] = {}
        self._never = self._value([False])

    def expand(self, arguments: bool) -> Expansion:
        top = Value([self._root, {"type": "object"}] if arguments else [self._root])
        if arguments:
            for shape, branch in self._shapes(top):
                named = {keyword for part in branch.parts for keyword in part}
                bare = "properties" in named and not named & {"additionalProperties", "patternProperties"}
                shape.closed |= bare and not shape.members and not shape.least
        values, seen = [top], {top}
        for value in values:
            value.shapes = [kept for shape, branch in self._shapes(value) for kept in self._allowed(shape, branch)]
            for child in (child for shape in value.shapes for child in shape.children):
                if child not in seen:
                    seen.add(child)
                    values.append(child)
        _check_depth(values)
        self._prune(values)
        if not top.shapes:
            raise SchemaError("it allows no object" if arguments else "it allows no value")
        return Expansion(top, tuple({key: None for value in values for shape in value.shapes for key in shape.lost}))

    def _value(self, nodes: Sequence[Any]) -> Value:
        self._step(1)
        kept = {id(node): node for node in nodes if node is not True}
        return self._values.setdefault(frozenset(kept), Value([*kept.values()]))

    def _step(self, count: int) -> None:
        self._steps += count
        if self._steps > MAX_STEPS:
            raise SchemaError(f"its alternatives take more than {MAX_STEPS:,} steps to work out")

    def _branches(self, nodes: Sequence[Any]) -> Iterator[_Branch]:
        # Each node that is still to be taken in comes with the nodes that led to it.
        stack: list[tuple[_Branch, list[tuple[Any, frozenset[int]]]]]
        stack = [(_Branch(), [(node, frozenset()) for node in reversed(nodes)])]
        while stack:
            branch, pending = stack.pop()
            self._step(1 + (len(pending) + len(branch.parts)) // 16)
            if not pending:
                yield branch
                continue
            (node, path), pending = pending[-1], pending[:-1]
            if isinstance(node, _Union):
                for index in reversed(range(len(node.options))):
                    others = [*node.options[:index], *node.options[index + 1 :]] if node.exclusive else []
                    self._step(1 + len(others) // 4)
                    rivals = (*branch.rivals, *(("oneOf", other) for other in others))
                    stack.append((replace(branch, rivals=rivals), [*pending, (node.options[index], path)]))
            elif id(node) in path:  # a loop of references that reads no text matches nothing
                continue
            elif node is True or any(node is part for part in branch.parts):
                stack.append((branch, pending))
            elif isinstance(node, dict):
                inner, path = [*_inner(node)], path | {id(node)}
                if "$ref" in node and (target := self._resolve(node["$ref"])) is None:
                    branch = replace(branch, lost=(*branch.lost, "$ref"))
                elif "$ref" in node:
                    inner.insert(0, target)
                rivals = (*branch.rivals, *([("not", node["not"])] if "not" in node else []))
                pending += ((each, path) for each in reversed(inner))
                stack.append((_Branch((*branch.parts, node), rivals, branch.lost), pending))
            elif node is not False:
                raise SchemaError(f"a schema must be an object or a Boolean, not {node!r:.80}")

    def _resolve(self, target: Any) -> Any:
        """What a reference points at, or None if that is outside the schema. Nothing is ever fetched."""
        base, _, fragment = unquote(str(target)).partition("#")
        try:
            if base and base != self._root.get("$id"):
                return None if fragment else self._named.get(base)
            node: Any = self._named["#" + fragment] if fragment[:1] not in ("", "/") else self._root
            for step in fragment.split("/")[1:]:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(f"the reference {target!r:.200} points at nothing") from None
        return node

    @cached_property
    def _named(self) -> dict[str, Json]:
        nodes: list[Any] = [self._root]
        for node in nodes:
            nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        names = (
            (mark, node.get(keyword), node) for node in nodes if isinstance(node, dict) for keyword, mark in _NAMES
        )
        return {mark + name: node for mark, name, node in names if isinstance(name, str)}

    def _shapes(self, value: Value) -> list[tuple[Shape, _Branch]]:
        """A value's shapes before their rivals are taken out."""
        if value not in self._made:
            self._made[value] = made = []
            for branch in self._branches(value.nodes):
                for name in _types(branch.parts):
                    self._step(1 + len(branch.parts) // 4)
                    shape = ShapeMaker(name, branch.parts, self._value).make()
                    shape.lost += branch.lost
                    lists = [listed for part in branch.parts for listed in _lists(part)]
                    if name in ("array", "object"):
                        lists = []  # `_inner` has made them into schemas
                    for listed in [*lists, *([_WORDS[name]] if name in _WORDS else [])]:
                        self._step(len(listed) // 4)
                        shape.listed = [each for each in listed if shape.admits(each)]
                    if shape.listed != []:
                        made.append((shape, branch))
        return self._made[value]

    def _allowed(self, shape: Shape, branch: _Branch) -> list[Shape]:
        """What is left of a shape without its rivals."""
        named = {keyword for part in branch.parts for keyword in part}
        if shape.type != "object" and "properties" in named and not named & {"type", "enum", "const"}:
            return []  # whoever lists properties wants an object
        shapes = [shape]
        for keyword, node in branch.rivals:
            for rival, its in self._shapes(self._value([node])):
                whole = not (rival.lost or its.rivals)
                shapes = [left for each in shapes for left in self._without(each, rival, keyword, whole)]
        return shapes

    def _without(self, shape: Shape, rival: Shape, keyword: str, whole: bool) -> list[Shape]:
        """`whole`: the rival allows no more than its schema does."""
        if self._disjoint(shape, rival, 3):
            return [shape]
        if shape.listed is not None and whole:
            listed = [each for each in shape.listed if not rival.admits(each)]
            return [replace(shape, listed=listed)] if listed else []
        if missing := [key for key in rival.required if key not in shape.required]:
            self._step(len(missing) * (1 + len(shape.members) // 16))
            return [replace(shape, members=shape.members | {key: self._never}) for key in missing]
        limits = rival.listed is not None or rival.most is not None or rival.least or rival.low or rival.high
        inner = any(child.nodes for child in (*rival.children, *rival.others.values()))
        if whole and not (limits or rival.checks or inner) and rival.type in (shape.type, "number"):
            return []
        return [replace(shape, lost=[*shape.lost, keyword])]

    def _disjoint(self, shape: Shape, rival: Shape, depth: int) -> bool:
        """Whether it is sure that nothing which a model can write in a shape matches a rival."""
        self._step(1)
        if shape.type != rival.type and {shape.type, rival.type} != {"integer", "number"}:
            return True
        for one, other in ((shape, rival), (rival, shape)):
            if one.listed is not None:
                return not any(map(other.admits, one.listed))
            if one.most is not None and one.most < other.least:
                return True
            if one.high and other.low and (one.high[0], not (one.high[1] or other.low[1])) <= (other.low[0], False):
                return True
        if shape.closed and not shape.members.keys() >= {*rival.required}:
            return True
        places = [(shape.member(key), rival.member(key)) for key in {*shape.required, *rival.required}]
        if shape.type == "array" and max(shape.least, rival.least):
            places.append(([*shape.prefix, shape.items][0], [*rival.prefix, rival.items][0]))
        return depth > 0 and any(
            all(self._disjoint(a, b, depth - 1) for a, _ in self._shapes(ours) for b, _ in self._shapes(theirs))
            for ours, theirs in places
            if ours and theirs
        )

    def _prune(self, values: list[Value]) -> None:
        """Drops the shapes that nothing has, since a model that began one could never finish it."""
        possible: set[Value] = set()
        count = -1
        while count < (count := len(possible)):
            self._step((len(values) - count) // 4)
            for value in reversed(values):
                if value not in possible and any(_is_possible(shape, possible) for shape in value.shapes):
                    possible.add(value)
        for value in values:
            value.shapes = [shape for shape in value.shapes if _is_possible(shape, possible)]


@dataclass(frozen=True)
class _Union:
    options: list[Any]
    exclusive: bool = False


def _inner(node: Json) -> Iterator[Any]:
    """The schemas and the unions that apply to the same value as a node."""
    for keyword in ("allOf", "anyOf", "oneOf", "enum"):
        if not isinstance(node.get(keyword, []), list):
            raise SchemaError(f"{keyword} must be a list, not {node[keyword]!r:.80}")
    yield from node.get("allOf", ())
    yield from (_Union(node[keyword], keyword == "oneOf") for keyword in ("anyOf", "oneOf") if keyword in node)
    for listed in _lists(node):
        yield _Union([{"type": _TYPES[:5]}, *(_exactly(each) for each in listed if isinstance(each, list | dict))])


def _lists(node: Json) -> list[list[Any]]:
    return [
        [node[keyword]] if keyword == "const" else node[keyword] for keyword in ("const", "enum") if keyword in node
    ]


def _exactly(data: list[Any] | Json) -> Json:
    if isinstance(data, list):
        items = [{"const": item} for item in data]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(data)}
    members = {key: {"const": item} for key, item in data.items()}
    return {"type": "object", "properties": members, "required": [*data], "additionalProperties": False}


def _types(parts: Sequence[Json]) -> list[str]:
    types = list(_TYPES)
    for stated in (part["type"] for part in parts if "type" in part):
        names = list(stated) if isinstance(stated, list | tuple) else [stated]
        if unknown := [name for name in names if name not in _TYPES]:
            raise SchemaError(f"{unknown[0]!r:.80} is not a type")
        types = [name for name in types if name in names or (name == "integer" and "number" in names)]
    return [name for name in types if name != "integer" or "number" not in types]


def _check_depth(values: list[Value]) -> None:
    """llguidance follows rules by recursion, so a long chain of them overflows the stack and kills the process.

    A chain passes each value once. So it is no longer than all those that lead to a cycle, and the deepest other one.
    """
    inner = {value: {child for shape in value.shapes for child in shape.children if child.nodes} for value in values}
    own = {value: max(map(_levels, value.shapes), default=0) for value in values}
    sorter, depths = TopologicalSorter(inner), dict[Value, int]()
    with suppress(CycleError):  # the sorter still gives the values that lead to none
        sorter.prepare()
    while ready := sorter.get_ready():
        depths |= {value: own[value] + max(map(depths.__getitem__, inner[value]), default=0) for value in ready}
        sorter.done(*ready)
    if max(depths.values(), default=0) + sum(own[value] for value in values if value not in depths) > MAX_LEVELS:
        raise SchemaError(f"its values could nest more than {MAX_LEVELS} levels deep")


def _levels(shape: Shape) -> int:
    """A tuple and a wide object take several levels of rules."""
    return 1 + len(shape.prefix) + len(shape.members).bit_length() // 2


def _is_possible(shape: Shape, possible: set[Value]) -> bool:
    if shape.listed is not None:
        return True
    if shape.most is not None and shape.most < max(shape.least, len(shape.required)):
        return False
    if shape.type == "array":
        return possible.issuperset([*shape.prefix, shape.items][: shape.least])
    if shape.type == "object":
        endless = not shape.closed and not possible.isdisjoint(shape.others.values())
        enough = endless or sum(value in possible for value in shape.members.values()) >= shape.least
        return enough and all(shape.members[key] in possible for key in shape.required)
    if shape.type == "integer" and not shape.checks:
        low, high = shape.integers()
        return low is None or high is None or low <= high
    return "Unsatisfiable" not in schemas.rule_error(schemas.json_rule(shape.schema()))
