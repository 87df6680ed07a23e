"""What a block is written with. It asks a recorder for tensors, buffers and room in the cache, and adds instructions.

A model is walked in only this way. Over real weights the walk gives a program. Over a `Listing`, which has none, it
gives the tensors to load and the cache to allocate.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from kvfold.cache.group import Group
from kvfold.cache.grouping import Grouping, Place
from kvfold.errors import KvfoldError
from kvfold.formats.weight_format import F32
from kvfold.kernels import instructions as ins
from kvfold.kernels.weight import Weight
from kvfold.models.compute.entries import AbsorbedEntry, Entry, FloatEntry, MatrixEntry, Role, TableEntry
from kvfold.models.compute.matrix import Matrix, Unpacked
from kvfold.models.compute.rope import Rope

Mode = Literal["store", "add"]


@dataclass(frozen=True)
class RmsNorm:
    name: str | None  # of its gain, if it has one
    eps: float
    centered: bool = False  # the checkpoint holds the gain less 1
    scale: float = 1.0  # multiplies the gain


@dataclass(frozen=True, kw_only=True)
class Sight:
    """How a text model treats the rows of an image, beyond taking them in place of embeddings."""

    both_ways: Literal["everywhere", "in windows"] | None = None  # the layers in which they see each other
    # How many of RoPE's pairs also turn by a row's place in its image: of each three, the second by y, the third by x.
    axis_pairs: tuple[int, int] | None = None


class Gain(NamedTuple):
    """An `RmsNorm`, ready to apply."""

    values: Tensor
    eps: float


class Projection(NamedTuple):
    module: str
    matrix: Matrix
    bias: Tensor | None


class Store(Protocol):
    """Where a recorder finds tensors."""

    @property
    def device(self) -> torch.device: ...

    def floats(self, entry: FloatEntry) -> Tensor: ...

    def table(self, entry: TableEntry) -> Unpacked: ...

    def matrix(self, entry: MatrixEntry) -> Matrix: ...

    def stacks(self, entry: AbsorbedEntry) -> tuple[Weight, Weight]: ...


class Listing:
    """A store that notes what it is asked for, and answers with the right shapes and no contents."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    def floats(self, entry: FloatEntry | TableEntry) -> Tensor:
        self.entries[entry.name] = entry
        return torch.zeros(()).expand(entry.shape)

    table = floats

    def matrix(self, entry: MatrixEntry) -> Matrix:
        self.entries[entry.name] = entry
        return Matrix(tuple(_hollow(entry.experts or 1, rows, entry.columns) for rows, _ in entry.parts))

    def stacks(self, entry: AbsorbedEntry) -> tuple[Weight, Weight]:
        self.entries[entry.name] = entry
        return _hollow(entry.heads, entry.rank, entry.key_dim), _hollow(entry.heads, entry.value_dim, entry.rank)


def _hollow(stack: int, rows: int, columns: int) -> Weight:
    return Weight(F32, rows, columns, torch.empty(stack, 0))


class Recorder:
    """Records over buffers of `rows` rows, which all layers share. Rows that no step reaches are never touched."""

    def __init__(self, store: Store, rows: int, max_context: int) -> None:
        self.store, self._rows, self._max_context = store, rows, max_context
        self.grouping = Grouping()
        self.places: dict[int, Place] = {}  # by layer
        self.lookups: list[tuple[Unpacked, Tensor]] = []  # tables on the host, and the buffers that their rows go in
        self.layer = 0
        self.sight = Sight()
        self.angles: dict[Rope, ins.Angles] = {}
        self._prefix = ""
        self._buffers: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self._instructions: list[ins.Instruction] = []
        self.ids = self.buffer("ids", dtype=torch.int32)
        self.positions = self.buffer("positions", dtype=torch.int32)

    def seeing(self, sight: Sight) -> "Recorder":
        """A fresh one over the same buffers, for steps that hold rows of images."""
        twin = Recorder(self.store, self._rows, self._max_context)
        twin._buffers, twin.ids, twin.positions, twin.sight = self._buffers, self.ids, self.positions, sight
        return twin

    def image_buffers(self) -> list[Tensor]:
        """For each row: its y and its x in its image, and how many rows of that follow it. They are 0 for text."""
        return [self.buffer(name, dtype=torch.int32) for name in ("image y", "image x", "image rest")]

    def ahead(self, window: int | None) -> Tensor | None:
        """For an `Attend`."""
        wanted = self.sight.both_ways == "everywhere" or (self.sight.both_ways and window is not None)
        return self.image_buffers()[2] if wanted else None

    @contextmanager
    def inside(self, layer: int, prefix: str) -> Iterator[None]:
        """Names are taken as those of a layer's own modules."""
        self.layer, self._prefix = layer, prefix
        yield
        self._prefix = ""

    def name(self, name: str) -> str:
        return self._prefix + name

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.store.floats(FloatEntry(self.name(name), shape))

    def gain(self, norm: RmsNorm, size: int) -> Gain:
        values = torch.ones(size, device=self.store.device) if norm.name is None else self.floats(norm.name, size)
        return Gain((values + norm.centered) * norm.scale, norm.eps)

    def look_up(self, entry: TableEntry) -> Tensor:
        """A buffer that whoever runs the program fills with the table's rows for `ids`."""
        rows = self.buffer(entry.name, entry.shape[1])
        self.lookups.append((self.store.table(entry), rows))
        return rows

    def projection(self, module: str, columns: int, *parts: tuple[int, Role], bias: bool = False) -> Projection:
        matrix = self.store.matrix(MatrixEntry(self.name(f"{module}.weight"), parts, columns))
        return Projection(self.name(module), matrix, self.floats(f"{module}.bias", matrix.rows) if bias else None)

    def projections(
        self, modules: Sequence[str], columns: int, parts: Sequence[tuple[int, Role]], *, bias: bool = False
    ) -> list[Projection]:
        """Parts that a checkpoint holds in a module each, or all in one."""
        shares = [parts] if len(modules) == 1 else [[part] for part in parts]
        return [self.projection(name, columns, *share, bias=bias) for name, share in zip(modules, shares, strict=True)]

    def weights(self, entry: MatrixEntry) -> tuple[Weight, ...]:
        """A matrix's parts, for an instruction other than `Linear`."""
        matrix = self.store.matrix(entry)
        if matrix.input_scale is not None or matrix.input_order is not None:
            raise KvfoldError(f"{entry.name} has an input scale or act-order, which only a linear can apply")
        return matrix.parts

    def keep(self, shape: Group) -> Place:
        """Room in the cache, for what this layer keeps between steps."""
        self.places[self.layer] = self.grouping.add(shape)
        return self.places[self.layer]

    def buffer(self, purpose: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """[rows, *shape], the same tensor each time that it is asked for."""
        if (purpose, shape) not in self._buffers:
            self._buffers[purpose, shape] = torch.empty(self._rows, *shape, dtype=dtype, device=self.store.device)
        return self._buffers[purpose, shape]

    def add(self, *instructions: ins.Instruction) -> None:
        self._instructions += instructions

    def take(self) -> list[ins.Instruction]:
        """The instructions that were added since the last call."""
        taken, self._instructions = self._instructions, []
        return taken

    def norm(self, x: Tensor, gain: Gain, out: Tensor | None = None) -> None:
        """Over the last axis of [rows, dim] or [rows, heads, dim], and in place without `out`."""
        self.add(ins.Norm(x=_heads(x), gain=gain.values, eps=gain.eps, out=_heads(x if out is None else out)))

    def elementwise(
        self, x: Tensor, out: Tensor, *, factor: Tensor | None = None, term: Tensor | None = None, **settings: Any
    ) -> None:
        """As `kernels.instructions.Elementwise`, on [rows, dim] as well as on [rows, heads, dim]."""
        factor, term = (None if each is None else _heads(each) for each in (factor, term))
        self.add(ins.Elementwise(x=_heads(x), out=_heads(out), factor=factor, term=term, **settings))

    def rotate(self, x: Tensor, rope: Rope) -> None:
        """[rows, heads, dim], in place. A rope's angles are computed once a step, by the first layer to use them."""
        if rope not in self.angles:
            cos, sin = (self.buffer(f"{name} {len(self.angles)}", rope.dim // 2) for name in ("cos", "sin"))
            frequencies = rope.frequencies(self._max_context).to(self.store.device)
            self.angles[rope] = ins.Angles(
                positions=self.positions,
                frequencies=frequencies,
                gain=rope.gain,
                cos=cos,
                sin=sin,
                growth=rope.growth,
                period=rope.period,
            )
            self.add(self.angles[rope])
        angles = self.angles[rope]
        self.add(ins.ApplyRope(x=x[..., : rope.dim], cos=angles.cos, sin=angles.sin, interleaved=rope.interleaved))
        for axis, count in enumerate(self.sight.axis_pairs or (), 1):  # for text, these turn by exactly nothing
            cos, sin = (self.buffer(f"{name} of an axis", rope.dim // 2) for name in ("cos", "sin"))
            frequencies = torch.zeros_like(angles.frequencies)
            frequencies[axis : 3 * count : 3] = angles.frequencies[axis : 3 * count : 3]
            self.add(
                ins.Angles(
                    positions=self.image_buffers()[axis - 1], frequencies=frequencies, gain=1.0, cos=cos, sin=sin
                ),
                ins.ApplyRope(x=x[..., : rope.dim], cos=cos, sin=sin, interleaved=rope.interleaved),
            )

    def linear(
        self,
        x: Tensor,
        projections: Sequence[Projection],
        out: Tensor,
        mode: Mode | Literal["gated"] = "store",
        *,
        norm: Gain | None = None,
        activation: Literal["silu", "gelu"] = "silu",
        function: ins.Function = "identity",
    ) -> None:
        """Projections that read the same input, in as few products as can be. Heads are so many more columns."""
        first, modules = projections[0].matrix, " and ".join(each.module for each in projections)
        if any(not _same(first.input_scale, each.matrix.input_scale) for each in projections):
            raise KvfoldError(f"{modules} read the same input, so they need the same input scale")
        weights = tuple(part for each in projections for part in each.matrix.parts)
        one_order = all(_same(first.input_order, each.matrix.input_order) for each in projections)
        if mode == "gated" and not (one_order and weights[0].format == weights[1].format):
            both = self.buffer("gate and up", 2 * weights[0].rows)
            self.linear(x, projections, both, norm=norm)
            gate, up = both.chunk(2, dim=1)
            self.elementwise(gate, out.flatten(1), function=activation, factor=up)
            return
        if not one_order:
            shares = out.flatten(1).split([each.matrix.rows for each in projections], dim=1)
            for each, share in zip(projections, shares, strict=True):
                self.linear(x, [each], share, mode, norm=norm, function=function)
            return
        bias = None
        if any(each.bias is not None for each in projections):
            bias = torch.cat([x.new_zeros(matrix.rows) if own is None else own for _, matrix, own in projections])
        self.add(
            ins.Linear(
                x=x.flatten(1),
                weights=weights,
                out=out.flatten(1),
                mode=mode,
                activation=activation,
                function=function,
                bias=bias,
                norm_gain=None if norm is None else norm.values,
                norm_eps=0.0 if norm is None else norm.eps,
                input_scale=first.input_scale,
                input_order=first.input_order,
            )
        )


def _heads(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x[:, None]


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)
