"""What a vision tower is, apart from its weights, and how its images enter the text model.

Its tensors have llama.cpp's names, which are the same in every family.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from kvfold.kernels import instructions as ins
from kvfold.models.compute.blocks.encoder import AxialRope, LayerNorm
from kvfold.models.compute.blocks.tower import NormedBranch
from kvfold.models.compute.entries import Entry, Role
from kvfold.models.compute.layer import Branch
from kvfold.models.compute.recorder import Listing, Recorder, Sight

Size = tuple[int, int]  # width and height, in pixels


class View(NamedTuple):
    """What the tower is shown in one run: the image, scaled to each of `sizes` in turn, and perhaps cropped."""

    sizes: tuple[Size, ...]
    box: tuple[int, int, int, int] | None = None

    @property
    def size(self) -> Size:
        return self.sizes[-1] if self.box is None else (self.box[2] - self.box[0], self.box[3] - self.box[1])


@dataclass(frozen=True, kw_only=True)
class Pixels:
    resample: int  # Pillow's number for the filter
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """Each square of `merge` by `merge` patches becomes one token."""

    hidden: int
    text_hidden: int
    patch: int
    merge: int
    most_tokens: int  # of one view
    pixels: Pixels
    patch_bias: bool = True
    positions: tuple[int, ...]  # the table's shape: [side * side, hidden], or for each axis its own, [2, side, hidden]
    rope: AxialRope | None = None
    layers: int
    branches: tuple[Branch | NormedBranch, ...]  # of every layer
    final_norm: LayerNorm | None
    pool_scale: float | None = None  # a square's patches are averaged and multiplied by this, or else are concatenated
    standardizes: bool = False
    projector: Branch

    placeholder: str  # what the model's own template writes for an image
    frame: tuple[str, str] = ("", "")  # and around that
    token: str  # that stands for each of an image's rows
    layout: Callable[[int, int], list[str | View]]  # from an image's size to what replaces its placeholder
    sight: Sight

    def record(self, r: Recorder) -> list[ins.Instruction]:
        """`patches`, and a residual stream that holds their positions' rows -> the residual stream."""
        stream, patches = self.residual(r), self.patches(r)
        embedding = r.projection("v.patch_embd", patches.shape[1], (self.hidden, Role.ROUTER), bias=self.patch_bias)
        r.linear(patches, [embedding], stream, "add")
        for layer in range(self.layers):
            with r.inside(layer, f"v.blk.{layer}."):
                for branch in self.branches:
                    branch.record(r, stream, stream)
        if self.final_norm is not None:
            self.final_norm.record(r, stream)
        return r.take()

    def record_projector(self, r: Recorder) -> list[ins.Instruction]:
        """`merged` -> `tokens`."""
        self.projector.record(r, self.merged(r), self.tokens(r), "store")
        return r.take()

    def host_tensors(self, r: Recorder) -> list[Tensor]:
        """The table of positions, and then any bias and scale that standardize."""
        vectors = [r.floats(f"v.std_{part}", self.hidden) for part in ("bias", "scale") if self.standardizes]
        return [r.floats("v.position_embd.weight", *self.positions), *vectors]

    def patches(self, r: Recorder) -> Tensor:
        return r.buffer("patches", 3 * self.patch**2)

    def residual(self, r: Recorder) -> Tensor:
        return r.buffer("residual", self.hidden)

    def merged(self, r: Recorder) -> Tensor:
        return r.buffer("merged", self.hidden * (1 if self.pool_scale else self.merge**2))

    def tokens(self, r: Recorder) -> Tensor:
        return r.buffer("tokens", self.text_hidden)

    def grid(self, view: View) -> tuple[int, int]:
        """Its rows and its columns of tokens."""
        return view.size[1] // (self.patch * self.merge), view.size[0] // (self.patch * self.merge)

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        r = Recorder(listing := Listing(), 0, 0)
        for part in (self.record, self.record_projector, self.host_tensors):
            part(r)
        return tuple(listing.entries.values())
