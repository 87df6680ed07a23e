"""How a file packs rows of weights, as a table of bits that a back end can follow with no knowledge of the file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class BitMap(NamedTuple):
    """For each bit of a field of `Quantized`, over one block of a row. Each byte starts with its lowest bit."""

    sources: NDArray[np.int32]  # the bit of the block that it copies, or -1 if it starts as zero
    inverted: Bytes  # 1 if it is then inverted


@dataclass(frozen=True, eq=False)
class Packing:
    """A row is a run of blocks. It may be spread over several planes, each with its share of every block.

    `unpack` takes uint8 [blocks, sum(sizes)], and gives the fields of a `Quantized` with a row for each block. It may
    only copy and invert bits.
    """

    columns: int  # in a block
    sizes: tuple[int, ...]  # a block's bytes in each plane
    unpack: Callable[[Bytes], Mapping[str, NDArray[Any]]]
    scale_table: NDArray[np.uint16] | None = None  # if a scale unpacks to a byte: the bits of the float that each means

    @cached_property
    def bit_maps(self) -> dict[str, BitMap]:
        """By field. They are found by watching `unpack`, which so stays the only description of the packing.

        Number the block's bits from 1. It is given a block of zeros, and then one for each binary digit of those
        numbers, so each bit that comes out spells the number of the one that it copies.
        """
        numbers = np.arange(1, 8 * sum(self.sizes) + 1, dtype=np.int32)
        digits = np.arange(len(numbers).bit_length(), dtype=np.int32)[:, None]
        probes = np.packbits(np.vstack([0 * numbers, numbers >> digits & 1]), axis=1, bitorder="little")
        maps = {}
        for name, field in self.unpack(probes).items():
            bits = np.unpackbits(field.reshape(len(probes), -1).view(np.uint8), axis=1, bitorder="little")
            maps[name] = BitMap(((bits[1:] ^ bits[0]) << digits).sum(axis=0, dtype=np.int32) - 1, bits[0])
        return maps
