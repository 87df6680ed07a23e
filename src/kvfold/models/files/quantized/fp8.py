"""FP8, with a scale for each block (DeepSeek, Qwen), each row or each tensor (Ministral 3).

NAME is FP8 [rows, columns], or a stack of experts. NAME_scale_inv, or NAME_scale, multiplies it.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats.catalog import Element
from kvfold.formats.weights import NOT_FINITE
from kvfold.models.config import Config
from kvfold.models.files.quantized.fp4 import powers_of_two
from kvfold.models.files.quantized.packing import SCALES, WHOLE, Coding, Grid, Rows, fit
from kvfold.models.files.quantized.unread import MATRIX, STACK, Importer, Unread
from kvfold.models.storage.mapped import rows_of
from kvfold.models.storage.stored import StoredMatrix

CODES = {torch.float8_e4m3fn: Element.FP8_E4M3, torch.float8_e5m2: Element.FP8_E5M2}
SCALE_DTYPES = (*SCALES, torch.uint8, torch.float8_e8m0fnu)
_LARGEST = {torch.float8_e4m3fn: 0x7E, torch.float8_e5m2: 0x7B}  # codes above these are not numbers


def importer(config: Config) -> Importer:
    config.choice("expert_dtype", "fp8")
    if config.has("weight_block_size"):
        height, width = block_shape(config, "weight_block_size")
        return partial(_matrices, {height}, {width})
    return partial(_matrices, {1, 128, WHOLE}, {128, WHOLE})  # vLLM's defaults, and transformers'


def block_shape(config: Config, field: str) -> tuple[int, ...]:
    """(rows, columns)."""
    block = config.indices(field)
    if len(block) != 2 or min(block) < 1:
        raise config.error(field, "it must be two positive numbers")
    return block


def _matrices(heights: set[int], widths: set[int], unread: Unread) -> Iterator[tuple[str, StoredMatrix]]:
    coded = [name for name, tensor in unread.tensors.items() if tensor.dtype in CODES]
    scaled = unread.stems("_scale_inv") + [f"{module}.weight" for module in unread.stems(".weight_scale")]
    for name in dict.fromkeys(coded + scaled):
        codes = unread.take(name, CODES, MATRIX, STACK)
        scale = f"{name}_scale" if f"{name}_scale" in unread else f"{name}_scale_inv"
        grid = Grid.over(scale, unread.take(scale, SCALE_DTYPES), codes.shape, heights, widths)
        yield name, matrix(name, codes, grid)


def matrix(name: str, codes: Tensor, grid: Grid) -> StoredMatrix:
    """Scales that are single bytes are exponents, as in MXFP8."""
    exponents = grid.scales.dtype not in SCALES
    dtype = torch.bfloat16 if exponents else grid.scales.dtype
    coding = Coding(name="fp8", bits=8, floats=CODES[codes.dtype], group=grid.width, scales=dtype)

    def read(rows: Tensor) -> Rows:
        own, scales = rows_of(codes, rows), rows_of(grid.scales, grid.tiles(rows))
        if (own.view(torch.uint8) & 0x7F).max() > _LARGEST[codes.dtype]:
            raise KvfoldError(NOT_FINITE)
        return Rows(own, powers_of_two(scales) if exponents else scales)

    return fit(name, coding, tuple(codes.shape), read)
