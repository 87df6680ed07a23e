"""The page codec: how tokens enter an open page, how it is sealed, and what either form reads back as.

Pages are uint8 [..., bytes], laid out as `layout.py` says. Leading axes (pages, layers, heads) are carried along.
"""

import torch
from torch import Tensor

from kvfold.formats.fitting import F16_MAX, covering_grid, fitted_grid, top_level
from kvfold.formats.layout import PageLayout, Section
from kvfold.formats.weights import CODE_DTYPES, reciprocal


def hadamard(x: Tensor, block: int) -> Tensor:
    """Rotate the last axis by an orthonormal Sylvester Hadamard matrix in each block. It is its own inverse."""
    span = 1
    while span < block:
        a, b = x.unflatten(-1, (-1, 2, span)).unbind(-2)
        x = torch.stack((a + b, a - b), dim=-2).flatten(-3)
        span *= 2
    return x * float(block**-0.5)


def open_views(layout: PageLayout, pages: Tensor) -> tuple[Tensor, Tensor]:
    """Writable f16 views [..., 64, padded dim] of the keys and the values of open pages."""
    keys, values = (_orient(section, _matrix(section, pages)) for section in layout.open_sections)
    return keys, values


def to_stored(layout: PageLayout, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Float [..., dim] -> f16 [..., padded dim], as an open page holds it: padded, rotated and saturated."""
    keys, values = (
        torch.nn.functional.pad(x.float().clamp(-F16_MAX, F16_MAX), (0, section.padded_dim - section.dim))
        for section, x in zip(layout.open_sections, (keys, values), strict=True)
    )
    return keys.half(), hadamard(values, layout.hadamard_block).clamp(-F16_MAX, F16_MAX).half()


def seal(layout: PageLayout, pages: Tensor) -> Tensor:
    """Full open pages [..., open_bytes] -> packed pages [..., packed_bytes]."""
    pairs = zip(layout.open_sections, layout.packed_sections, strict=True)
    return torch.cat([_encode(packed, _matrix(source, pages).float()) for source, packed in pairs], dim=-1)


def reopen(layout: PageLayout, pages: Tensor) -> Tensor:
    """Packed pages -> open pages that hold their dequantized numbers."""
    sections = [
        _decode(section, pages).clamp(-F16_MAX, F16_MAX).half().flatten(-2) for section in layout.packed_sections
    ]
    return torch.cat(sections, dim=-1).view(torch.uint8)


def read(layout: PageLayout, pages: Tensor, *, packed: bool) -> tuple[Tensor, Tensor]:
    """The keys and values that pages stand for, each float32 [..., 64, dim]."""
    sections = layout.packed_sections if packed else layout.open_sections
    keys, values = (_orient(section, _decode(section, pages)) for section in sections)
    return keys[..., : layout.key_dim], hadamard(values, layout.hadamard_block)[..., : layout.value_dim]


def _orient(section: Section, matrix: Tensor) -> Tensor:
    """[..., depth, lanes] -> [..., token, channel]."""
    return matrix.transpose(-1, -2) if section.per_channel else matrix


def _matrix(section: Section, pages: Tensor) -> Tensor:
    """A view [..., depth, lanes] of a section whose codes are floats."""
    codes = pages[..., section.codes_start : section.end].view(CODE_DTYPES[section.element])
    return torch.unflatten(codes, -1, (section.depth, section.lanes))


def _encode(section: Section, matrix: Tensor) -> Tensor:
    element, top = section.element, top_level(section.element)
    # FP8 is finest near zero, which is where a token's values cluster.
    centred = element.integer or section.per_channel
    grid = fitted_grid(element, matrix) if element.bits < 8 else covering_grid(element, matrix, centred=centred)
    scales, offsets, steps = grid
    levels = ((matrix - offsets) * reciprocal(steps)).clamp(-top, top)
    if element.integer:
        codes, *later = (levels + top).round().to(torch.uint8).unflatten(-2, (-1, 8 // element.bits, 4)).unbind(-3)
        for place, field in enumerate(later, 1):
            codes = codes | field << place * element.bits
        codes = codes.transpose(-1, -2).flatten(-3)
    else:
        codes = levels.to(CODE_DTYPES[section.element]).flatten(-2)
    return torch.cat([x.view(torch.uint8) for x in (scales.flatten(-2), offsets.flatten(-2), codes)], dim=-1)


def _decode(section: Section, pages: Tensor) -> Tensor:
    """float32 [..., depth, lanes]."""
    if section.element.integer:
        codes = torch.unflatten(pages[..., section.codes_start : section.end], -1, (-1, section.lanes, 4)).transpose(
            -1, -2
        )
        bits = section.element.bits
        codes = torch.cat([codes >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-2)
        levels = codes.flatten(-3, -2).float() - top_level(section.element)
    else:
        levels = _matrix(section, pages).float()
    if not section.element.scaled:
        return levels
    scales, offsets = pages[..., section.start : section.codes_start].view(torch.float16).float().chunk(2, dim=-1)
    return levels * scales[..., None] + offsets[..., None]
