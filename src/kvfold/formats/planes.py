"""Quantized rows with their bits packed, as converted models and the row-major back ends hold them.

A plane is one field of `Quantized`, with these changes. Codes of under 8 bits keep their low four in "codes", two to a
byte, and any others in "high_bits", four or eight to a byte. In both, earlier columns take the lower bits. Integer
codes of 8 bits are int8, less 128.
"""

from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from kvfold.errors import KvfoldError
from kvfold.formats.catalog import GROUP
from kvfold.formats.packing import Bytes, Packing
from kvfold.formats.weight_format import WeightFormat
from kvfold.formats.weights import CODE_DTYPES, Quantized

Kinds = dict[str, tuple[torch.dtype, int]]  # by name: the type, and how many of it a row has


def plane_kinds(format: WeightFormat, columns: int) -> Kinds:
    integers, floats = torch.int8 if format.bits == 8 else torch.uint8, CODE_DTYPES[format.scales]
    dtypes = {
        "codes": integers if format.floats is None else CODE_DTYPES[format.floats],
        "high_bits": torch.uint8,
        "scales": floats,
        "offsets": floats,
        "zeros": torch.uint8,
        "scale_factors": torch.int8,
        "offset_factors": torch.int8,
    }
    return {name: (dtypes[name], size // dtypes[name].itemsize) for name, size in format.plane_bytes(columns).items()}


def field_kinds(format: WeightFormat, columns: int) -> Kinds:
    """The same for the tensors of a `Quantized`."""
    kinds = plane_kinds(format, columns)
    kinds.pop("high_bits", None)
    return kinds if format.floats is not None else kinds | {"codes": (torch.uint8, format.padded(columns))}


def fields(rows: Quantized) -> dict[str, Tensor]:
    """The tensors that the rows have, by name, checked against their format."""
    found = {name: value for name, value in vars(rows).items() if isinstance(value, Tensor)}
    kinds = field_kinds(rows.format, rows.columns)
    if found.keys() != kinds.keys():
        raise KvfoldError(f"rows in {rows.format.name} need {', '.join(kinds)}, but have {', '.join(found)}")
    for name, (dtype, count) in kinds.items():
        if (found[name].dtype, found[name].shape) != (dtype, shape := (len(rows.codes), count)):
            actual = f"{found[name].dtype} {list(found[name].shape)}"
            raise KvfoldError(f"the {name} of rows in {rows.format.name} must be {dtype} {list(shape)}, not {actual}")
    return found


def to_planes(rows: Quantized) -> dict[str, Tensor]:
    planes, bits = fields(rows), rows.format.bits
    if bits < 8:
        planes["codes"] = _pack(rows.codes, 4)
        if bits > 4:
            planes["high_bits"] = _pack(rows.codes >> 4, bits - 4)
    elif rows.format.floats is None:
        planes["codes"] = (rows.codes ^ 128).view(torch.int8)
    return planes


def from_planes(format: WeightFormat, columns: int, planes: Mapping[str, Tensor]) -> Quantized:
    others = dict(planes)
    codes = others.pop("codes")
    if format.bits < 8:
        codes = _unpack(codes, 4)
        if format.bits > 4:
            codes |= _unpack(others.pop("high_bits"), format.bits - 4) << 4
    elif format.floats is None:
        codes = codes.view(torch.uint8) ^ 128
    return Quantized(format, columns, codes, **others)


@lru_cache(maxsize=32)
def plane_packing(format: WeightFormat) -> Packing:
    """For planes in the order of `plane_kinds`, whose rows are a multiple of 32 columns or are padded to one."""
    columns = format.padded(GROUP)
    kinds, sizes = plane_kinds(format, columns), tuple(format.plane_bytes(columns).values())

    def unpack(blocks: Bytes) -> dict[str, Bytes]:
        shares = zip(kinds.items(), torch.from_numpy(blocks).split(list(sizes), dim=1), strict=True)
        planes = {name: share.contiguous().view(dtype) for (name, (dtype, _)), share in shares}
        return {name: x.view(torch.uint8).numpy() for name, x in fields(from_planes(format, columns, planes)).items()}

    return Packing(columns, sizes, unpack)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """The low `bits` of each byte of uint8 [rows, n] -> uint8 [rows, n * bits / 8]."""
    first, *later = torch.unflatten(codes & (1 << bits) - 1, 1, (-1, 8 // bits)).unbind(2)
    for place, code in enumerate(later, 1):
        first = first | code << place * bits
    return first


def _unpack(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)
