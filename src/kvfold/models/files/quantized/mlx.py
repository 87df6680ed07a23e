"""MLX's quantization, of embeddings and stacks of experts as well as plain matrices.

weight is uint32 [..., rows, columns * bits / 32], and scales is [..., rows, groups]. Affine modules have float scales,
and biases of the same shape. The other modes have a byte for each scale.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.models.config import Config
from kvfold.models.files.quantized import fp4, fp8, mlx_layout
from kvfold.models.files.quantized.packing import SCALES, Coding, Grid, Rows, fit, unpack
from kvfold.models.files.quantized.unread import MATRIX, STACK, Importer, Unread
from kvfold.models.storage.mapped import rows_of
from kvfold.models.storage.stored import StoredMatrix


def importer(config: Config) -> Importer:
    own = [config.section(module) for module, value in config.fields.items() if isinstance(value, dict)]
    for each in (config, *own):
        each.choice("mode", "affine", "mxfp4", "mxfp8", "nvfp4")
    usual_group = config.size("group_size")

    def matrices(unread: Unread) -> Iterator[tuple[str, StoredMatrix]]:
        # The model's own sizes give each module's bits and group, whatever the config says of it, as in mlx-lm.
        widths = mlx_layout.columns(unread.spec)
        coded = [name for name in unread.stems(".weight") if unread.tensors[f"{name}.weight"].dtype == torch.uint32]
        for module in dict.fromkeys(coded + unread.stems(".scales", ".biases")):
            words = unread.take(f"{module}.weight", [torch.uint32], MATRIX, STACK).view(torch.int32)
            scales = unread.take(f"{module}.scales", [*SCALES, torch.uint8], (*words.shape[:-1], None))
            columns = widths.get(f"{module}.weight", usual_group * scales.shape[-1])
            yield f"{module}.weight", _matrix(module, words, scales, columns, unread)

    return matrices


def _matrix(module: str, words: Tensor, scales: Tensor, columns: int, unread: Unread) -> StoredMatrix:
    (bits, spare_bits), (group, spare) = divmod(32 * words.shape[-1], columns), divmod(columns, scales.shape[-1])
    if spare_bits or spare or bits not in (2, 3, 4, 5, 6, 8):
        raise KvfoldError(
            f"{module} has {words.shape[-1]} words and {scales.shape[-1]} scales in a row, "
            f"which do not make the {columns} columns that config.json calls for"
        )
    if scales.dtype in SCALES:
        return _affine(module, words, scales, unread.take(f"{module}.biases", [scales.dtype], scales.shape), bits)
    if (bits, group) == (4, 32):
        return fp4.mxfp4(module, words, scales)
    if (bits, group) == (4, 16):
        return fp4.nvfp4(module, words, scales.view(torch.float8_e4m3fn))
    if (bits, group) == (8, 32):
        return fp8.matrix(module, words.view(torch.float8_e4m3fn), Grid(scales, words.shape[-2], 1, group))
    raise KvfoldError(f"{module}.scales is torch.uint8, but no such mode has {bits} bits in groups of {group}")


def _affine(module: str, words: Tensor, scales: Tensor, biases: Tensor, bits: int) -> StoredMatrix:
    columns = 32 * words.shape[-1] // bits
    group = columns // scales.shape[-1]
    coding = Coding(name="mlx", bits=bits, group=group, scales=scales.dtype, offset="float")

    def read(rows: Tensor) -> Rows:
        codes = unpack(rows_of(words, rows), bits)
        return Rows(codes, rows_of(scales, rows), rows_of(biases, rows))

    return fit(module, coding, (*words.shape[:-1], columns), read)
