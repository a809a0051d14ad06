"""The statistics of the calibration tokens that a layer's solver needs, summed a batch at a time."""

import torch
from torch import Tensor

from shrinklab.runtime.arithmetic import GramSums


class Sums:
    """H = Xᵀ X, and G = Yᵀ X for some target Y. `sample` keeps one in `every` of the inputs, for smoothing."""

    def __init__(self, inputs: int, outputs: int, device: torch.device, every: int) -> None:
        self._sums, self._every = GramSums(inputs, outputs, device), every
        self.sample: list[Tensor] = []

    def add(self, x: Tensor, y: Tensor | None, weights: Tensor) -> None:
        """Add a batch of tokens, each multiplied by its weight."""
        weights = weights.to(x.dtype).view(-1, 1)
        x = (x.flatten(0, 1) * weights).float()
        if self._every:
            self.sample.append(x[len(self.sample) % self._every :: self._every].clone())
        self._sums.add(x, None if y is None else y.flatten(0, 1) * weights)

    @property
    def G(self) -> Tensor:
        return self._sums.yx

    def hessian(self) -> Tensor:
        return self._sums.xx()
