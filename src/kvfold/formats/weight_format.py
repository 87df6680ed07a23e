"""How a matrix of weights is stored, as data. Nothing here imports PyTorch.

Nearly every scheme in use is small codes, with a scale and perhaps an offset for each group of them along a row. One
description serves them all, so reading another program's file moves bits, and rounds no weight that it describes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import lcm
from typing import Literal

from kvfold.errors import KvfoldError, Option
from kvfold.formats.catalog import GROUP, Element, round_up


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """weight = scale * level + offset, where the scale and the offset are those of its group.

    A code's level is the number that it spells if `floats` is set, or else `table[code]`, or else `code - zero`. With
    no `offset`, zero is the middle code, 2 ** (bits - 1). With "float" it is 0, and with "code" each group has its own.

    With a `block`, the floats are stored only once for that many weights. A group's scale is then its block's times
    an int8 of its own, and so is its offset.
    """

    name: str = field(compare=False)  # for people to read
    bits: int  # of a code: 4, 5, 6 or 8 for integers
    floats: Element | None = None
    table: tuple[int, ...] | None = None  # 16 int8 levels, for codes of 4 bits
    group: int | None = 32  # 16 or a multiple of 32. None is for floats of 16 bits and more, which have no scales.
    block: int | None = None  # a multiple of `group` and of 32
    scales: Element = Element.F16  # or BF16 or F32, and offsets are the same
    offset: Literal["float", "code"] | None = None

    def __post_init__(self) -> None:
        for holds, rule in self._rules():
            if not holds:
                raise KvfoldError(f"the weight format {self.name} is not supported: {rule}")

    def _rules(self) -> Iterator[tuple[bool, str]]:
        group, block, table = self.group, self.block, self.table
        if self.floats is None:
            yield self.bits in (4, 5, 6, 8), f"integer codes have 4, 5, 6 or 8 bits, not {self.bits}"
        else:
            yield not self.floats.integer and self.floats.bits == self.bits, f"its floats do not have {self.bits} bits"
            yield (table, block, self.offset) == (None,) * 3, "floats take no table, block or offset"
            yield group != 16, "floats take no groups of 16"
        yield (group is None) == (self.bits > 8), "codes of up to 8 bits need a group, and wider ones take none"
        yield not self.scales.scaled, f"scales are f16, bf16 or f32, not {self.scales.name.lower()}"
        yield self.offset in (None, "float", "code"), f"an offset is 'float' or 'code', not {self.offset!r}"
        if group is not None:
            yield group == 16 or _is_multiple(group, GROUP), f"a group is 16 or a multiple of 32, not {group}"
            yield block is None or _is_multiple(block, lcm(group, GROUP)), f"{block} is no block for groups of {group}"
        if table is not None:
            yield self.bits == 4 and self.offset is None, "a table goes with codes of 4 bits and no offset"
            yield len(table) == 16 and all(level in range(-128, 128) for level in table), "a table is 16 int8 levels"

    @property
    def plain(self) -> bool:
        """Whether it has nothing but codes and, if they need them, an f16 scale for each 32, as our own formats do."""
        extras = (self.table, self.block, self.offset)
        return self.group in (None, GROUP) and self.scales is Element.F16 and extras == (None,) * 3

    def padded(self, columns: int) -> int:
        """The codes that a row is stored as."""
        return columns if self.group is None else round_up(columns, lcm(self.block or self.group, GROUP))

    def plane_bytes(self, columns: int) -> dict[str, int]:
        """What one row takes in each of the planes that `planes.py` packs it into."""
        width = self.padded(columns)
        sizes = {"codes": width * (4 if self.bits < 8 else self.bits) // 8}
        if self.group is not None:
            groups, floats = width // self.group, width // (self.block or self.group) * self.scales.bits // 8
            sizes |= {
                "high_bits": width * (self.bits % 4) // 8,
                "scales": floats,
                "offsets": floats * (self.offset == "float"),
                "zeros": groups * (self.offset == "code"),
                "scale_factors": groups * (self.block is not None),
                "offset_factors": groups * (self.block is not None and self.offset == "float"),
            }
        return {name: size for name, size in sizes.items() if size}


def _is_multiple(count: int, unit: int) -> bool:
    return isinstance(count, int) and 0 < count < 2**28 and count % unit == 0


F32 = WeightFormat(name="f32", bits=32, floats=Element.F32, group=None)
BF16 = WeightFormat(name="bf16", bits=16, floats=Element.BF16, group=None)
F16 = WeightFormat(name="f16", bits=16, floats=Element.F16, group=None)  # only for files that hold it
INT8 = WeightFormat(name="int8", bits=8)
INT6 = WeightFormat(name="int6", bits=6)
INT5 = WeightFormat(name="int5", bits=5)
INT4 = WeightFormat(name="int4", bits=4)
FP8_E4M3 = WeightFormat(name="fp8_e4m3", bits=8, floats=Element.FP8_E4M3)
FP8_E5M2 = WeightFormat(name="fp8_e5m2", bits=8, floats=Element.FP8_E5M2)
WEIGHT_FORMATS = {format.name: format for format in (F32, BF16, INT8, INT6, INT5, INT4, FP8_E4M3, FP8_E5M2)}

_IPEX_LLM_NAMES = {
    "sym_int4": "int4",
    "asym_int4": "int4",
    "woq_int4": "int4",
    "nf4": "int4",
    "fp4": "int4",
    "sym_int5": "int5",
    "asym_int5": "int5",
    "sym_int8": "int8",
    "fp8": "fp8_e5m2",
    "fp16": "bf16",
}


def weight_format(name: str) -> WeightFormat:
    """The weight format that a user named."""
    if isinstance(name, str) and name in _IPEX_LLM_NAMES:
        raise KvfoldError(f"weights={name!r} is ipex-llm's name: use {_IPEX_LLM_NAMES[name]!r}")
    if not isinstance(name, str) or name not in WEIGHT_FORMATS:
        raise KvfoldError("unknown ", Option("weights"), f" format {name!r}: choose from {', '.join(WEIGHT_FORMATS)}")
    return WEIGHT_FORMATS[name]


def matrix_bytes(format: WeightFormat, rows: int, columns: int) -> int:
    """The size of a packed matrix, before a back end pads it."""
    return rows * sum(format.plane_bytes(columns).values())
