"""What the schemes share: codes packed into words, grids of scales, and the fitting of both to what kernels take."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvfold.errors import KvfoldError
from kvfold.formats.catalog import Element, round_up
from kvfold.formats.weight_format import WeightFormat
from kvfold.formats.weights import Quantized
from kvfold.models.compute.matrix import naming
from kvfold.models.storage.stored import StoredMatrix

SCALES = {torch.float16: Element.F16, torch.bfloat16: Element.BF16, torch.float32: Element.F32}
WHOLE = -1  # as the size of a group, which is how configs spell it
_HELD_BITS = {1: 4, 2: 4, 3: 4, 4: 4, 5: 5, 6: 6, 7: 8, 8: 8}


def unpack(words: Tensor, bits: int) -> Tensor:
    """[..., words] -> uint8 [..., codes]. Codes fill the words from the lowest bit up, and may straddle two."""
    stream, period = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1), math.lcm(bits, 8)
    runs = pad(stream, (0, -stream.shape[-1] % (period // 8))).unflatten(-1, (-1, period // 8))
    codes = []
    for start in range(0, period, bits):
        byte, shift = divmod(start, 8)
        code = runs[..., byte] >> shift
        codes.append(code if shift + bits <= 8 else code | runs[..., byte + 1] << 8 - shift)
    return torch.stack(codes, dim=-1).flatten(-2).bitwise_and_(2**bits - 1)


def columns_of(tensor: Tensor, columns: Tensor) -> Tensor:
    """Columns of a matrix that a file holds transposed, as rows."""
    first, last = int(columns.min()), int(columns.max())
    # Copying the band first reads the file in runs. Gathering from it directly would miss the cache on every number.
    return tensor[:, first : last + 1].contiguous().T.contiguous().index_select(0, columns - first)


def span(name: str, length: int, scales: int, declared: Collection[int]) -> int:
    """How many of `length` weights share each of so many scales. The last may have fewer, so the config must say."""
    allowed = {length if size == WHOLE else min(size, length) for size in declared if size}
    sizes = {size for size in allowed if -(-length // size) == scales}
    if len(sizes) != 1:
        raise KvfoldError(
            f"{name} has {scales} scales along {length} weights, but config.json has groups of {sorted(declared)}"
        )
    return sizes.pop()


@dataclass(frozen=True)
class Grid:
    """Scales for tiles of a matrix, or of a stack. A tile may be a group in one row, a row, a block or the whole."""

    scales: Tensor  # [..., tiles down, tiles across]
    rows: int
    height: int
    width: int

    @staticmethod
    def over(
        name: str, scales: Tensor, shape: tuple[int, ...], heights: Collection[int], widths: Collection[int]
    ) -> "Grid":
        *stack, rows, columns = shape
        if scales.numel() == math.prod(stack):
            scales = scales.view(*stack, 1, 1)
        elif scales.shape == shape[:-1]:
            scales = scales[..., None]
        if scales.dim() != len(shape) or scales.shape[:-2] != shape[:-2]:
            raise KvfoldError(f"{name} has shape {list(scales.shape)}, which does not suit weights of {list(shape)}")
        height = span(name, rows, scales.shape[-2], heights)
        return Grid(scales, rows, height, span(name, columns, scales.shape[-1], widths))

    def tiles(self, rows: Tensor) -> Tensor:
        """For each row of weights, its row of scales."""
        return rows // self.rows * self.scales.shape[-2] + rows % self.rows // self.height


def sorted_columns(name: str, groups: Tensor, size: int) -> Tensor | None:
    """Given each column's group, the order that brings each group together. None if they are together already."""
    together = torch.arange(len(groups), dtype=groups.dtype) // size
    if torch.equal(groups, together):
        return None
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order, together):
        raise KvfoldError(f"{name} does not put {size} columns in each group")
    return order.int()


@dataclass(frozen=True, kw_only=True)
class Coding:
    """A `WeightFormat` as a file has it: any bits up to 8, and groups of any size, of which the last may be short."""

    name: str
    bits: int
    group: int
    scales: torch.dtype
    floats: Element | None = None
    table: tuple[int, ...] | None = None
    offset: Literal["float", "code"] | None = None


class Rows(NamedTuple):
    """As in `Quantized`, but not padded."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    zeros: Tensor | None = None


def fit(
    name: str, coding: Coding, shape: tuple[int, ...], read: Callable[[Tensor], Rows], order: Tensor | None = None
) -> StoredMatrix:
    """The same numbers, in a format that kernels take. `order` is from `sorted_columns`."""
    columns, bits = shape[-1], _HELD_BITS[coding.bits]
    padded = round_up(columns, 32)
    size = padded if coding.group >= columns else coding.group
    if size % 16:
        raise KvfoldError(f"{name} has groups of {size} weights, and kvfold implements only multiples of 16")
    group = math.gcd(size, padded) if size % 32 == 0 else 16  # repeating scales costs less than padding a short group
    with naming(name):
        format = WeightFormat(
            name=coding.name,
            bits=bits,
            floats=coding.floats,
            table=coding.table,
            group=group,
            scales=SCALES[coding.scales],
            offset=coding.offset,
        )
    recenter = 0 if coding.offset else 2 ** (bits - 1) - 2 ** (coding.bits - 1)

    def read_fitted(rows: Tensor) -> Quantized:
        found = read(rows)
        codes = found.codes.view(torch.uint8)[:, :columns]
        codes = pad(codes if order is None else codes.index_select(1, order), (0, padded - columns)).add_(recenter)
        groups = torch.arange(0, padded, group).clamp_(max=columns - 1) // size
        by_group = (None if values is None else values.index_select(1, groups) for values in found[1:])
        return Quantized(format, columns, codes.view(found.codes.dtype), *by_group)

    return StoredMatrix(format, shape, read_fitted, order)
