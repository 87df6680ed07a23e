"""Weights kept in their portable order, for back ends that need no other."""

import torch
from torch import Tensor

from kvfold.formats.catalog import GROUP, Element, matrix_bytes, round_up
from kvfold.formats.weights import CODE_DTYPES, Quantized, quantize
from kvfold.kernels.backend import Backend
from kvfold.kernels.weight import Weight


def views(weight: Weight) -> tuple[Tensor, Tensor | None]:
    """The codes [stack, rows, ...] and the scales [stack, rows, groups] of a weight, as `Quantized` orders them."""
    element, rows = weight.element, weight.rows
    width = round_up(weight.columns, GROUP) if element.scaled else weight.columns
    end = rows * width * element.bits // 8
    codes = weight.data[:, :end].view(CODE_DTYPES[element]).unflatten(1, (rows, -1))
    if not element.scaled:
        return codes, None
    return codes, weight.data[:, end : end + 2 * rows * width // GROUP].view(torch.float16).unflatten(1, (rows, -1))


class RowMajorBackend(Backend):
    """Each matrix is all its codes, then all its scales, padded to 16 bytes."""

    def new_weight(self, element: Element, rows: int, columns: int, stack: int = 1) -> Weight:
        size = round_up(matrix_bytes(element, rows, columns), 16)
        return Weight(element, rows, columns, torch.zeros(stack, size, dtype=torch.uint8, device=self.device))

    def write_rows(self, weight: Weight, block: Tensor | Quantized, start: int = 0, index: int = 0) -> None:
        if isinstance(block, Tensor):
            block = quantize(block.detach().to(self.device), weight.element)
        target = self.read_rows(weight, start, start + len(block.codes), index)
        target.codes.copy_(block.codes)
        if target.scales is not None and block.scales is not None:
            target.scales.copy_(block.scales)

    def read_rows(self, weight: Weight, start: int = 0, stop: int | None = None, index: int = 0) -> Quantized:
        codes, scales = views(weight)
        rows = (index, slice(start, stop))
        return Quantized(weight.element, weight.columns, codes[rows], None if scales is None else scales[rows])
