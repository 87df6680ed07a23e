"""Rounding weights so as to suit the inputs that they will meet.

Calibration scales up the weights of loud input channels, so that they are rounded more finely, and tries five scales
for each group. It keeps the key projections in int8, though for int5 and int6 only where heads share keys. Those two
formats then store a group's scale as a byte, under a float for about 512 weights. Of routed experts, only the gate and
up matrices are calibrated, by the search for scales alone.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvfold.formats.catalog import GROUP
from kvfold.formats.weight_format import WeightFormat
from kvfold.formats.weights import (
    Quantized,
    as_stored,
    by_group,
    level_range,
    nearest_scales,
    quantize,
    quantize_under,
    reciprocal,
    split_groups,
)
from kvfold.models.compute.entries import Role

# The scales to try: that which puts a group's peak on the outermost code, and that with the range so many steps wider.
_STEPS = (0.0, -0.4, -0.8, -1.2, 0.48)
_FLOOR = 0.01  # of the mean RMS: a channel that was silent in the sample may not be silent in use
_BLOCK = 512  # about so many weights share a float


def calibrated_format(weights: WeightFormat, role: Role, rows: int, columns: int) -> WeightFormat:
    """For a run of rows. With five or six bits, there is less error left to buy off, so bytes are spent more sparingly.

    Keys get eight bits only where several heads share them, and a group's scale is a byte under its block's float.
    """
    if weights.bits == 4:
        return role.format(weights, calibrated=True)
    format = role.format(weights, calibrated=rows < columns)
    blocks = [block for block in range(4 * GROUP, 2 * _BLOCK, GROUP) if columns % block == 0]
    return replace(format, block=min(blocks, key=lambda b: abs(b - _BLOCK))) if blocks and format.bits < 8 else format


@dataclass(frozen=True)
class Calibrated:
    """Weights on loud input channels are scaled up, and so rounded more finely, and the inputs are scaled down."""

    input_scale: Tensor | None  # float32 [columns]
    importance: Tensor  # float32 [columns], what a squared error in a scaled weight costs

    @classmethod
    def for_inputs(cls, rms: Tensor, *, rescale: bool = True) -> "Calibrated":
        """From each input channel's RMS. Without `rescale`, for kernels that cannot scale their inputs."""
        rms = rms.float().cpu()
        rms = (rms / rms.mean()).nan_to_num(1.0).clamp(min=_FLOOR)
        return cls(rms.rsqrt(), rms) if rescale else cls(None, rms.square())

    def quantize(self, rows: Tensor, format: WeightFormat) -> Quantized:
        """Float [rows, columns], as they are in the checkpoint -> codes that expect scaled inputs."""
        rows = rows.float().cpu()
        if self.input_scale is not None:
            rows = rows / self.input_scale
        if format.bits >= 8:
            return quantize(rows, format)
        return quantize_under(rows, format, *self._best_scales(rows, format))

    def _best_scales(self, rows: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor | None]:
        """Candidates are judged as they would be stored, since at 6 bits that rounding is as large as a step."""
        groups, importance = split_groups(rows, format), split_groups(self.importance[None], format)
        least, greatest = level_range(format)
        stretches = torch.tensor([1 - step / least for step in _STEPS])[:, None, None]
        nearest = nearest_scales(rows, format).half().float()
        floats, factors = as_stored(nearest * stretches.max(), format)
        if factors is None:
            candidates = (nearest * stretches).half()
        else:
            candidates = (factors * (stretches / stretches.max())).round().char()
        errors = []
        for candidate in candidates:
            scales = by_group(candidate, None) if factors is None else by_group(floats, candidate)
            rounded = (groups * reciprocal(scales)).round_().clamp_(least, greatest).mul_(scales)
            errors.append(rounded.sub_(groups).square_().mul_(importance).sum(dim=-1))
        best = candidates.gather(0, torch.stack(errors).min(dim=0, keepdim=True).indices)[0]
        return (best, None) if factors is None else (floats, best)
