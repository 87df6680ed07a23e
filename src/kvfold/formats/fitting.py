"""Choosing the scale and the offset of each row of a page's section. Every back end gives these same bits.

With 8 bits, the codes just cover the row. With fewer, it pays to clip a little and to fit the rest:

1. The row is rounded to whole *units*, 256 across its range, so that every sum below is exact in any order.
2. Sixteen ways of cutting the range into equal bins are tried. The one whose codes correlate best with the row wins.
3. Least squares would shrink the row towards its mean, and so flatten the attention. Its step only decides the codes:
   the scale that is stored is the larger one under which the errors are uncorrelated with the numbers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvfold.formats.catalog import Element
from kvfold.formats.weights import FP8_TOP, reciprocal

F16_MAX = 65504.0
UNITS = 256
# How much of a bin is cut off at either end of the range: this, or one to three quarters more. At -0.5 the outermost
# code lies on the outermost number.
LEAST_CUT = {Element.INT4: -0.5, Element.INT2: -0.125}


class Grid(NamedTuple):
    """Each is [..., rows, 1]."""

    scales: Tensor  # f16
    offsets: Tensor  # f16
    steps: Tensor  # what a number's distance from the offset is divided by, to find its level


def top_level(element: Element) -> float:
    """The level of the outermost code. For integers it is also the code that stands for zero."""
    return ((1 << element.bits) - 1) / 2 if element.integer else FP8_TOP


def covering_grid(element: Element, rows: Tensor, *, centred: bool) -> Grid:
    low, high = rows.aminmax(dim=-1, keepdim=True)
    offsets = _to_f16((low + high) * 0.5 if centred else torch.zeros_like(low))
    # The scale is chosen after the offset is rounded, so that it covers the offset's own error.
    scales = _to_f16(torch.maximum(high - offsets, offsets - low) / high.new_tensor(top_level(element)))
    return Grid(scales, offsets, scales)


def fitted_grid(element: Element, rows: Tensor) -> Grid:
    low, high = rows.aminmax(dim=-1, keepdim=True)
    unit, n, bins = (high - low) / UNITS, rows.new_tensor(rows.shape[-1]), 1 << element.bits
    units = ((rows - low) * reciprocal(unit)).round()
    total, squares = _sum(units), _sum(units.int().square()).float()

    tries = []
    for index in range(16):
        below, above = (LEAST_CUT[element] + quarters / 4 for quarters in divmod(index, 4))
        codes = (units * ((bins + below + above) / UNITS) - (0.5 + below)).round_().clamp_(0, bins - 1)
        tries.append(torch.stack((_sum(codes), _sum(codes * codes), _sum(codes * units))))
    sums, code_squares, products = torch.cat(tries, dim=-1)
    # The codes' variance, and their covariance with the row, times n squared. A constant row would have none.
    spreads, links = (code_squares * n - sums * sums).clamp(min=1), (products * n - sums * total).clamp(min=1)
    best = (links * links / spreads).argmax(dim=-1, keepdim=True)
    code_sum, spread, link = (x.gather(-1, best) for x in (sums, spreads, links))

    scales = _to_f16((squares * n - total * total) / link * unit)
    offsets = _to_f16(low + total / n * unit + (top_level(element) - code_sum / n) * scales)
    return Grid(scales, offsets, link / spread * unit)


def _sum(rows: Tensor) -> Tensor:
    return rows.sum(dim=-1, keepdim=True)


def _to_f16(x: Tensor) -> Tensor:
    return x.clamp(-F16_MAX, F16_MAX).half()
