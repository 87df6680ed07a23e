"""Where the bytes of one head's page lie. Every back end uses this layout.

A page has two sections, keys then values. Each is a matrix [depth, lanes], where depth is the axis that attention sums
over: channels for keys, tokens for values. If scaled, it has one f16 scale and one f16 offset for each depth index, so
both fold into the other operand of the product (the query, or the softmax weights):

    f16     codes[depth][lanes]
    fp8     scales[depth] offsets[depth] codes[depth][lanes]
    int8    scales[depth] offsets[depth] codes[depth / 4][lanes][4]
    int4    scales[depth] offsets[depth] codes[depth / 8][lanes][4]    depths 0-3 in low halves, 4-7 in high halves
    int2    scales[depth] offsets[depth] codes[depth / 16][lanes][4]   depths 0-3 in the lowest two bits, and so on

A number is scale * level + offset. An FP8 code is its own level, and an integer code is unsigned, with level
code - 127.5, 7.5 or 1.5. A latent (`ckv`) is key and value at once, and is stored once, as keys are, in 4 bits or more.
"""

from dataclasses import dataclass
from functools import cached_property

from kvfold.formats.catalog import LANES, PAGE, Element, KvFormat, round_up

MAX_HADAMARD_BLOCK = 64


@dataclass(frozen=True)
class Section:
    """The keys or the values of one head's page."""

    element: Element
    dim: int  # channels, without padding
    per_channel: bool  # whether depth runs over channels rather than tokens
    start: int  # bytes from the page's beginning

    @property
    def padded_dim(self) -> int:
        return round_up(self.dim, LANES)

    @property
    def depth(self) -> int:
        return self.padded_dim if self.per_channel else PAGE

    @property
    def lanes(self) -> int:
        return PAGE if self.per_channel else self.padded_dim

    @property
    def codes_start(self) -> int:
        return self.start + (4 * self.depth if self.element.scaled else 0)

    @property
    def end(self) -> int:
        return self.codes_start + self.depth * self.lanes * self.element.bits // 8


@dataclass(frozen=True)
class PageLayout:
    """A cache format at one head size. With `latent`, the keys are `k_pe` and the values are `ckv`."""

    format: KvFormat
    key_dim: int
    value_dim: int
    latent: bool = False

    @cached_property
    def open_sections(self) -> tuple[Section, Section]:
        return self._sections(Element.F16, Element.F16)

    @cached_property
    def packed_sections(self) -> tuple[Section, Section]:
        too_coarse = self.latent and self.format.value is Element.INT2
        return self._sections(self.format.key, Element.INT4 if too_coarse else self.format.value)

    @property
    def open_bytes(self) -> int:
        return self.open_sections[1].end

    @property
    def packed_bytes(self) -> int:
        return self.packed_sections[1].end

    @property
    def hadamard_block(self) -> int:
        """The size of the blocks in which padded values are rotated as they are appended; 1 for no rotation."""
        if self.latent or self.format.value.bits >= 8:
            return 1
        padded = round_up(self.value_dim, LANES)
        return min(padded & -padded, MAX_HADAMARD_BLOCK)

    def _sections(self, key: Element, value: Element) -> tuple[Section, Section]:
        keys = Section(key, self.key_dim, True, 0)
        return keys, Section(value, self.value_dim, self.latent, keys.end)
