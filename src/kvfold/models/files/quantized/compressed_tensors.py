"""compressed-tensors, which llm-compressor writes.

weight is int8 or FP8 [rows, columns]. Or weight_packed is int32 [rows, columns * bits / 32], or for floats of four
bits uint8 [rows, columns / 2]. weight_scale and weight_zero_point have a number for each tile.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.models.config import Config
from kvfold.models.files.quantized import fp4, fp8
from kvfold.models.files.quantized.packing import (
    SCALES,
    WHOLE,
    Coding,
    Grid,
    Rows,
    fit,
    sorted_columns,
    unpack,
)
from kvfold.models.files.quantized.unread import MATRIX, Importer, Unread
from kvfold.models.storage.mapped import rows_of
from kvfold.models.storage.stored import StoredMatrix

_KINDS = ("pack", "int", "float", "naive", "mxfp4-pack", "nvfp4-pack", "mxfp8")
_FORMATS = ("dense", "mixed-precision", *(f"{kind}-quantized" for kind in _KINDS))
_PIECES = ("packed", "scale", "shape", "zero_point", "g_idx", "global_scale")


def importer(config: Config) -> Importer:
    config.choice("format", *_FORMATS)
    config.section("sparsity_config").choice("format", "dense")
    for field in ("transform_config", "moe_sparsity_config"):
        if config.section(field).fields:
            raise config.error(field, "kvfold does not implement it")
    # A module's tensors tell which group it is in, or that it was ignored, so targets need not be matched.
    groups = config.section("config_groups")
    variants = []
    for group in map(groups.section, groups.fields):
        group.choice("format", *_FORMATS)
        if group.has("weights"):
            variants.append(weights := group.section("weights"))
            weights.choice("type", "int", "float")
    tiles = [_tile(each) for each in variants]
    integers = [each for each in variants if each.fields.get("type") != "float"]
    return _CompressedTensors(
        bits={each.size("num_bits", 8, most=8) for each in integers},
        heights={height for height, _ in tiles},
        widths={width for _, width in tiles},
        symmetric={each.flag("symmetric", True) for each in integers},
        shuffled=all(each.fields.get("actorder") in (True, "group", "dynamic") for each in integers),
    ).matrices


def _tile(weights: Config) -> tuple[int, ...]:
    """The rows and columns that share a scale."""
    strategy = weights.choice("strategy", None, "tensor", "channel", "group", "tensor_group", "block")
    strategy = strategy or ("group" if weights.has("group_size") else "tensor")
    if strategy == "block":
        return fp8.block_shape(weights, "block_structure")
    width = weights.size("group_size", least=WHOLE) if strategy.endswith("group") else WHOLE
    return (WHOLE if strategy == "tensor" else 1), width


@dataclass(frozen=True, kw_only=True)
class _CompressedTensors:
    bits: set[int]
    heights: set[int]
    widths: set[int]
    symmetric: set[bool]
    shuffled: bool

    def matrices(self, unread: Unread) -> Iterator[tuple[str, StoredMatrix]]:
        coded = [name for name in unread.stems(".weight") if unread.tensors[f"{name}.weight"].itemsize == 1]
        for module in dict.fromkeys(coded + unread.stems(*(f".weight_{piece}" for piece in _PIECES))):
            yield f"{module}.weight", self._matrix(f"{module}.weight", unread)

    def _matrix(self, name: str, unread: Unread) -> StoredMatrix:
        if name in unread:
            codes = unread.take(name, [torch.int8, *fp8.CODES], MATRIX)
            if codes.dtype == torch.int8:
                return self._integers(name, codes, 8, codes.shape[1], unread)
            _drop_zeros(name, unread)
            scales = unread.take(f"{name}_scale", fp8.SCALE_DTYPES)
            return fp8.matrix(name, codes, Grid.over(f"{name}_scale", scales, codes.shape, self.heights, self.widths))
        words = unread.take(f"{name}_packed", [torch.int32, torch.uint8], MATRIX)
        if words.dtype == torch.uint8:
            return _floats_of_four_bits(name, words, unread)
        rows, columns = unread.take(f"{name}_shape", [torch.int64, torch.int32], (2,)).tolist()
        fitting = [bits for bits in self.bits if (rows, -(-columns * bits // 32)) == words.shape]
        if len(fitting) != 1:
            raise KvfoldError(
                f"{name}_packed has shape {list(words.shape)}, but {name}_shape is {[rows, columns]}, "
                f"and config.json has integers of {sorted(self.bits)} bits"
            )
        return self._integers(name, words, fitting[0], columns, unread)

    def _integers(self, name: str, words: Tensor, bits: int, columns: int, unread: Unread) -> StoredMatrix:
        shape, order, zeros = (len(words), columns), None, None
        grid = Grid.over(f"{name}_scale", unread.take(f"{name}_scale", SCALES), shape, self.heights, self.widths)
        if f"{name}_g_idx" in unread or (self.shuffled and grid.width < columns):
            groups = unread.take(f"{name}_g_idx", [torch.int32, torch.int64], (columns,))
            order = sorted_columns(f"{name}_g_idx", groups, grid.width)
        if False not in self.symmetric:
            _drop_zeros(name, unread)
        elif f"{name}_zero_point" in unread or True not in self.symmetric:
            zeros = _take_zeros(f"{name}_zero_point", grid, bits, unread)
        coding = Coding(
            name="compressed-tensors",
            bits=bits,
            group=grid.width,
            scales=grid.scales.dtype,
            offset=None if zeros is None else "code",
        )

        def read(rows: Tensor) -> Rows:
            tiles = grid.tiles(rows)
            own_zeros = None if zeros is None else _zeros_of(zeros, tiles, bits)
            codes = _unsigned(rows_of(words, rows), bits)
            return Rows(codes, rows_of(grid.scales, tiles), zeros=own_zeros)

        return fit(name, coding, shape, read, order)


def _floats_of_four_bits(name: str, words: Tensor, unread: Unread) -> StoredMatrix:
    rows, columns = len(words), 2 * words.shape[1]
    if columns % 16:
        raise KvfoldError(f"{name}_packed has {columns} columns, which is not a whole number of groups")
    _drop_zeros(name, unread)
    scales = unread.tensors.get(f"{name}_scale")
    if scales is not None and scales.dtype == torch.uint8 and columns % 32 == 0:
        return fp4.mxfp4(name, words, unread.take(f"{name}_scale", [torch.uint8], (rows, columns // 32)))
    scales = unread.take(f"{name}_scale", [torch.float8_e4m3fn], (rows, columns // 16))
    divisor = float(unread.take(f"{name}_global_scale", SCALES, (), (1,)))
    if not 0 < divisor < 1e38:
        raise KvfoldError(f"{name}_global_scale is {divisor}, but should be a positive number")
    return fp4.nvfp4(name, words, scales, divisor)


def _unsigned(words: Tensor, bits: int) -> Tensor:
    """Packed codes have half their range added already, and int8 ones do not."""
    return words.view(torch.uint8) + 2 ** (bits - 1) if words.dtype == torch.int8 else unpack(words, bits)


def _take_zeros(name: str, grid: Grid, bits: int, unread: Unread) -> Tensor:
    """int8, shaped as the scales are, or int32 with each of their columns packed."""
    down, across = grid.scales.shape
    if name in unread and unread.tensors[name].dtype == torch.int32:
        return unread.take(name, [torch.int32], (-(-down * bits // 32), across))
    whole = [(), (1,)] if down == across == 1 else []
    zeros = unread.take(name, [torch.int8], (down, across), *whole).view(down, across)
    if not -(2 ** (bits - 1)) <= int(zeros.min()) <= int(zeros.max()) < 2 ** (bits - 1):
        raise KvfoldError(f"{name} has numbers that do not fit in {bits} bits")
    return zeros


def _zeros_of(zeros: Tensor, tiles: Tensor, bits: int) -> Tensor:
    """uint8 [tiles, groups]. Each 32 packed rows fill `bits` words, so only a band of those is unpacked."""
    if zeros.dtype == torch.int8:
        return _unsigned(rows_of(zeros, tiles), bits)
    first, last = int(tiles.min()) // 32, int(tiles.max()) // 32
    return rows_of(unpack(zeros[first * bits : (last + 1) * bits].T, bits).T, tiles - 32 * first)


def _drop_zeros(name: str, unread: Unread) -> None:
    """Early versions saved zero points for symmetric weights too."""
    zeros = unread.tensors.pop(f"{name}_zero_point", None)
    if zeros is not None and zeros.float().any():
        raise KvfoldError(f"{name}_zero_point is not zero, but config.json calls for symmetric weights")
