"""AWQ, in AutoAWQ's GEMM layout. Its channel scales are already folded into the layers before.

qweight is int32 [columns, rows / 8], qzeros is int32 [groups, rows / 8], and scales is [groups, rows].
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kvfold.models.config import Config
from kvfold.models.files.quantized.packing import SCALES, WHOLE, Coding, Rows, columns_of, fit, span
from kvfold.models.files.quantized.unread import MATRIX, Importer, Unread
from kvfold.models.storage.stored import StoredMatrix

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word holds each of its eight rows


def importer(config: Config) -> Importer:
    for field in ("version", "format", "checkpoint_format"):  # as AutoAWQ, transformers and GPTQModel call it
        config.choice(field, "gemm", "GEMM")
    if config.fields.get("backend") == "llm-awq":
        raise config.error("backend", "kvfold implements only AutoAWQ's gemm layout")
    config.choice("bits", 4)
    config.choice("rotation", None)
    return partial(_matrices, config.size("group_size", 128, least=WHOLE))


def _matrices(group_size: int, unread: Unread) -> Iterator[tuple[str, StoredMatrix]]:
    for module in unread.stems(".qweight", ".qzeros", ".scales"):
        yield f"{module}.weight", _matrix(module, group_size, unread)


def _matrix(module: str, group_size: int, unread: Unread) -> StoredMatrix:
    codes = unread.take(f"{module}.qweight", [torch.int32], MATRIX)
    columns, words = codes.shape
    scales = unread.take(f"{module}.scales", SCALES, (None, 8 * words))
    zeros = unread.take(f"{module}.qzeros", [torch.int32], (len(scales), words))
    group = span(f"{module}.scales", columns, len(scales), [group_size])
    coding = Coding(name="awq", bits=4, group=group, scales=scales.dtype, offset="code")

    def read(rows: Tensor) -> Rows:
        return Rows(_nibbles(codes, rows), columns_of(scales, rows), zeros=_nibbles(zeros, rows))

    return fit(module, coding, (8 * words, columns), read)


def _nibbles(words: Tensor, rows: Tensor) -> Tensor:
    """int32 [n, all rows / 8] -> uint8 [rows, n]."""
    shifts = 4 * words.new_tensor(_NIBBLES)[rows % 8, None]
    return columns_of(words, rows // 8).bitwise_right_shift_(shifts).to(torch.uint8).bitwise_and_(15)
