"""Floats of four bits, two to a byte: MXFP4, as gpt-oss is published, and NVFP4.

NAME_blocks is uint8 [experts, rows, groups, 16], and NAME_scales is uint8 [experts, rows, groups].
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvfold.models.config import Config
from kvfold.models.files.quantized.packing import Coding, Rows, fit, unpack
from kvfold.models.files.quantized.unread import STACK, Importer, Unread
from kvfold.models.storage.mapped import rows_of
from kvfold.models.storage.stored import StoredMatrix

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1's values are then whole; scales are halved
_MXFP4 = Coding(name="mxfp4", bits=4, table=_DOUBLED, group=32, scales=torch.bfloat16)


def importer(config: Config) -> Importer:
    return _matrices


def _matrices(unread: Unread) -> Iterator[tuple[str, StoredMatrix]]:
    for name in unread.stems("_blocks", "_scales"):
        blocks = unread.take(f"{name}_blocks", [torch.uint8], (*STACK, 16))
        yield name, mxfp4(name, blocks.flatten(2), unread.take(f"{name}_scales", [torch.uint8], blocks.shape[:-1]))


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 bytes as bfloat16, which has the same exponent."""
    return exponents.view(torch.float8_e8m0fnu).to(torch.bfloat16)


def mxfp4(name: str, words: Tensor, exponents: Tensor) -> StoredMatrix:
    """`exponents` is E8M0 [..., rows, columns / 32]."""
    columns = 32 * exponents.shape[-1]

    def read(rows: Tensor) -> Rows:
        return Rows(unpack(rows_of(words, rows), 4), powers_of_two(rows_of(exponents, rows)) / 2)

    return fit(name, _MXFP4, (*words.shape[:-1], columns), read)


def nvfp4(name: str, words: Tensor, scales: Tensor, divisor: float | None = None) -> StoredMatrix:
    """`scales` is E4M3 [..., rows, columns / 16], and the whole matrix may have a `divisor`."""
    dtype = torch.float16 if divisor is None else torch.float32  # the quotients need all of its digits
    coding = Coding(name="nvfp4", bits=4, table=_DOUBLED, group=16, scales=dtype)

    def read(rows: Tensor) -> Rows:
        own_scales = rows_of(scales, rows).to(dtype) / (2 * (divisor or 1))
        return Rows(unpack(rows_of(words, rows), 4), own_scales)

    return fit(name, coding, (*words.shape[:-1], 16 * scales.shape[-1]), read)
