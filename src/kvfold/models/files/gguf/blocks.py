"""ggml's types as weight formats. Unpacking a block only moves its bits, so every weight keeps its exact number.

Each function takes uint8 [blocks, bytes in each], and gives the fields of a `Quantized` with a row for each block.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats.catalog import Element
from kvfold.formats.packing import Bytes, Packing
from kvfold.formats.weight_format import INT5, WeightFormat
from kvfold.formats.weights import CODE_DTYPES, FLOAT_FORMATS, Quantized
from kvfold.models.files.gguf.header import FileTensor
from kvfold.models.storage.mapped import take_rows
from kvfold.models.storage.stored import PackedReader, StoredMatrix

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_Fields = dict[str, NDArray[Any]]
_EVERY_BYTE = 0x0101_0101_0101_0101


def _field(blocks: Bytes, start: int, size: int, dtype: type = np.uint8) -> NDArray[Any]:
    """A contiguous copy of some bytes of each block. Taken as one item, they are not copied a byte at a time."""
    return blocks[:, start : start + size].view(f"V{size}").copy().view(dtype)


def _half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return _field(blocks, start, 2, np.float16)


def _spread(packed: Bytes, bits: int, run: int, shift: int = 0) -> Bytes:
    """A byte for each field of `bits`, moved left by `shift`. The width of `packed` is a multiple of 8.

    ggml gives each `run` bytes several runs of weights: the first in their lowest bits, the next above, and so on.
    numpy is slow over short rows, so the arithmetic is on whole arrays of words, and runs are moved as single items.
    """
    words, mask = packed.reshape(-1).view(np.uint64), np.uint64((2**bits - 1 << shift) * _EVERY_BYTE)
    spread, field = np.empty((packed.size // run, 8 // bits), f"V{run}"), np.empty_like(words)
    for index, low in enumerate(range(0, 8, bits)):
        move = np.right_shift if low > shift else np.left_shift
        np.bitwise_and(words if low == shift else move(words, np.uint64(abs(low - shift)), out=field), mask, out=field)
        spread[:, index] = field.view(spread.dtype)
    return spread.view(np.uint8).reshape(len(packed), -1)


def _small_fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """As `_spread`, for the few bytes that hold a block's scales."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (packed.reshape(len(packed), -1, 1, run) >> shifts & np.uint8(2**bits - 1)).reshape(len(packed), -1)


def _nibbles(blocks: Bytes, start: int) -> Bytes:
    return _spread(_field(blocks, start, 16), 4, 16)


def _five_bits(blocks: Bytes, start: int) -> Bytes:
    high = np.unpackbits(_field(blocks, start, 4), bitorder="little").reshape(-1, 32)
    return _nibbles(blocks, start + 4) | high * np.uint8(16)


def _q4_0(blocks: Bytes) -> _Fields:
    return {"scales": _half(blocks, 0), "codes": _nibbles(blocks, 2)}


def _q4_1(blocks: Bytes) -> _Fields:
    return {"scales": _half(blocks, 0), "offsets": _half(blocks, 2), "codes": _nibbles(blocks, 4)}


def _q5_0(blocks: Bytes) -> _Fields:
    return {"scales": _half(blocks, 0), "codes": _five_bits(blocks, 2)}


def _q5_1(blocks: Bytes) -> _Fields:
    return {"scales": _half(blocks, 0), "offsets": _half(blocks, 2), "codes": _five_bits(blocks, 4)}


def _q8_0(blocks: Bytes) -> _Fields:
    return {"scales": _half(blocks, 0), "codes": _field(blocks, 2, 32) ^ np.uint8(128)}


def _q2_k(blocks: Bytes) -> _Fields:
    factors = _field(blocks, 0, 16)
    return {
        "scale_factors": (factors & 15).view(np.int8),
        "offset_factors": (factors >> 4).view(np.int8),
        "codes": _spread(_field(blocks, 16, 64), 2, 32),
        "scales": _half(blocks, 80),
        "offsets": -_half(blocks, 82),
    }


def _q3_k(blocks: Bytes) -> _Fields:
    codes = _spread(_field(blocks, 0, 32), 1, 32, shift=2) | _spread(_field(blocks, 32, 64), 2, 32)
    factors = _small_fields(blocks[:, 96:104], 4, 8) | _small_fields(blocks[:, 104:108], 2, 4) << 4
    # Zero is 4 among codes of three bits, and 8 among those of four.
    return {"codes": codes + np.uint8(4), "scale_factors": factors.view(np.int8) - 32, "scales": _half(blocks, 108)}


def _k_scales(blocks: Bytes) -> _Fields:
    """Q4_K's and Q5_K's 16 factors of 6 bits. Eight have a byte each, whose top bits complete the others' nibbles."""
    scales, offsets, nibbles = (_field(blocks, start, 4, np.uint32) for start in (4, 8, 12))

    def factors(whole: NDArray[np.uint32], low: NDArray[np.uint32]) -> NDArray[np.int8]:
        return np.hstack([whole & 0x3F3F3F3F, low & 0x0F0F0F0F | whole >> 2 & 0x30303030]).view(np.int8)

    return {
        "scales": _half(blocks, 0),
        "offsets": -_half(blocks, 2),
        "scale_factors": factors(scales, nibbles),
        "offset_factors": factors(offsets, nibbles >> 4),
    }


def _q4_k(blocks: Bytes) -> _Fields:
    return {**_k_scales(blocks), "codes": _spread(_field(blocks, 16, 128), 4, 32)}


def _q5_k(blocks: Bytes) -> _Fields:
    codes = _spread(_field(blocks, 48, 128), 4, 32)
    codes |= _spread(_field(blocks, 16, 32), 1, 32, shift=4)
    return {**_k_scales(blocks), "codes": codes}


def _q6_k(blocks: Bytes) -> _Fields:
    codes = _spread(_field(blocks, 0, 128), 4, 64)
    codes |= _spread(_field(blocks, 128, 64), 2, 32, shift=4)
    return {"codes": codes, "scale_factors": _field(blocks, 192, 16, np.int8), "scales": _half(blocks, 208)}


def _iq4_xs(blocks: Bytes) -> _Fields:
    factors = _small_fields(blocks[:, 4:8], 4, 1) | _small_fields(blocks[:, 2:4], 2, 1) << 4
    codes = _spread(_field(blocks, 8, 128), 4, 16)
    return {"scales": _half(blocks, 0), "scale_factors": factors.view(np.int8) - 32, "codes": codes}


def _mxfp4(blocks: Bytes) -> _Fields:
    return {"scales": _field(blocks, 0, 1), "codes": _nibbles(blocks, 1)}


def _nvfp4(blocks: Bytes) -> _Fields:
    return {"scales": _field(blocks, 0, 4), "codes": _spread(_field(blocks, 4, 32), 4, 8)}


_BYTES = np.arange(256, dtype=np.uint8)
# What a scale of one byte stands for. MXFP4's levels are doubled to make them whole, so it has 2 ** (byte - 128).
_SCALE_TABLES = {
    Type.MXFP4: (np.ldexp(np.float32(1), _BYTES.astype(np.int32) - 128).view(np.uint32) >> 16).astype(np.uint16),
    Type.NVFP4: quants.NVFP4.ue4m3_to_fp32(_BYTES).astype(np.float16).view(np.uint16),
}


class _Scheme(NamedTuple):
    format: WeightFormat
    packing: Packing


def _scheme(kind: Type, unpack: Callable[[Bytes], _Fields], **format: Any) -> tuple[Type, _Scheme]:
    columns, size = GGML_QUANT_SIZES[kind]
    packing = Packing(columns, (size,), unpack, _SCALE_TABLES.get(kind))
    return kind, _Scheme(WeightFormat(name=kind.name, **format), packing)


EXACT = dict(
    [
        _scheme(Type.Q4_0, _q4_0, bits=4),
        _scheme(Type.Q4_1, _q4_1, bits=4, offset="float"),
        _scheme(Type.Q5_0, _q5_0, bits=5),
        _scheme(Type.Q5_1, _q5_1, bits=5, offset="float"),
        _scheme(Type.Q8_0, _q8_0, bits=8),
        _scheme(Type.Q2_K, _q2_k, bits=4, group=16, block=256, offset="float"),
        _scheme(Type.Q3_K, _q3_k, bits=4, group=16, block=256),
        _scheme(Type.Q4_K, _q4_k, bits=4, block=256, offset="float"),
        _scheme(Type.Q5_K, _q5_k, bits=5, block=256, offset="float"),
        _scheme(Type.Q6_K, _q6_k, bits=6, group=16, block=256),
        _scheme(Type.IQ4_NL, _q4_0, bits=4, table=quants.IQ4_NL.kvalues),
        _scheme(Type.IQ4_XS, _iq4_xs, bits=4, block=256, table=quants.IQ4_NL.kvalues),
        _scheme(Type.MXFP4, _mxfp4, bits=4, table=quants.MXFP4.kvalues, scales=Element.BF16),
        _scheme(Type.NVFP4, _nvfp4, bits=4, group=16, table=quants.NVFP4.kvalues),
    ]
)
# These index large codebooks, or pack digits of base 3, and no kernel reads them.
WIDENED = frozenset(kind for kind in Type if kind.name.startswith(("IQ1_", "IQ2_", "IQ3_", "TQ1_", "TQ2_")))
WIDE = INT5


def _widen(kind: Type, blocks: Bytes) -> _Fields:
    """Levels from -15 to 15, so that a ternary weight and its negative stay equal and opposite."""
    groups = quants.dequantize(blocks, kind).reshape(-1, 32)
    scales = (np.abs(groups).max(axis=1, keepdims=True) / 15).astype(np.float16)
    levels = np.divide(groups, scales, out=np.zeros_like(groups), where=np.isfinite(scales) & (scales > 0))
    return {"scales": scales, "codes": (levels.round().clip(-15, 15) + 16).astype(np.uint8)}


def stored_matrix(tensor: FileTensor) -> StoredMatrix:
    """Floats are given in this form too, so that their rows can be reordered without a copy of the matrix."""
    kind, columns = tensor.type, tensor.shape[-1]
    if kind in FLOATS:
        return _float_matrix(tensor)
    if kind not in EXACT and kind not in WIDENED:
        raise KvfoldError(f"it is of type {kind.name}, which kvfold does not read")
    format, packing = EXACT.get(kind) or (WIDE, None)
    unpack = partial(_widen, kind) if packing is None else packing.unpack

    def read(rows: Tensor) -> Quantized:
        arrays = dict(unpack(take_rows(tensor.rows, rows).reshape(-1, GGML_QUANT_SIZES[kind][1])))
        if kind in _SCALE_TABLES:
            arrays["scales"] = _SCALE_TABLES[kind][arrays["scales"]].view(np.int16)
        fields = {name: torch.from_numpy(array).view(len(rows), -1) for name, array in arrays.items()}
        fields["scales"] = fields["scales"].view(CODE_DTYPES[format.scales])
        return Quantized(format, columns, **fields)

    return StoredMatrix(format, tensor.shape, read if packing is None else PackedReader(read, packing, (tensor.rows,)))


def _float_matrix(tensor: FileTensor) -> StoredMatrix:
    dtype = FLOATS[tensor.type]
    format = FLOAT_FORMATS[dtype]

    def read(rows: Tensor) -> Quantized:
        return Quantized(format, tensor.shape[-1], torch.from_numpy(take_rows(tensor.rows, rows)).view(dtype))

    return StoredMatrix(format, tensor.shape, read)
