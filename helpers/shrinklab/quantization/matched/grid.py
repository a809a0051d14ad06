"""The values that a quantized weight may take."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """The values that a weight may take: a code times its group's scale. No group size means one scale a row."""

    bits: int
    group_size: int | None = None
    floating: bool = False
    scale_dtype: torch.dtype = torch.bfloat16

    def round_(self, x: Tensor) -> Tensor:
        if self.floating:
            return x.copy_(x.clamp_(-448, 448).to(torch.float8_e4m3fn))
        return x.round_().clamp_(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)

    def covering_scales(self, groups: Tensor) -> Tensor:
        """Return the scales at which each group's largest weight just fits.

        int4 has one more level below zero than above. A signed scale gives that level to the largest weight.
        """
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if self.bits == 8:
            return torch.maximum(high, -low) / (448 if self.floating else 127)
        return torch.where(high > -low, high, low) / -(2 ** (self.bits - 1))

    def storable(self, scales: Tensor) -> Tensor:
        """Round scales as the checkpoint will hold them, so that the codes are chosen for the real values."""
        stored = scales.to(self.scale_dtype).float()
        return torch.where(stored.abs() < 1e-30, 2.0**-24, stored)
