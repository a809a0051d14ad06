"""What a layer's solver needs to know of the calibration tokens, summed a batch at a time."""

import torch
from torch import Tensor

from shrinklab.core import arithmetic


class Sums:
    """H = Xᵀ X and G = Yᵀ X for some Y that goes with the inputs, and a sample of the inputs for smoothing."""

    def __init__(self, inputs: int, outputs: int, device: torch.device, every: int) -> None:
        self._H, self.G = torch.zeros(inputs, inputs, device=device), torch.zeros(outputs, inputs, device=device)
        self.sample: list[Tensor] = []
        self._every = every
        # H is symmetric, so each strip of its rows is summed only as far as the diagonal.
        height = min(512, max(192, inputs // 4))
        self._strips = [slice(start, start + height) for start in range(0, inputs, height)]

    def add(self, x: Tensor, y: Tensor | None, weights: Tensor) -> None:
        weights = weights.to(x.dtype).view(-1, 1)
        x = (x.flatten(0, 1) * weights).float()
        if self._every:
            self.sample.append(x[len(self.sample) % self._every :: self._every].clone())
        with arithmetic.exact_for_bfloat16():
            if x.is_cpu and arithmetic.VNNI:
                # Rounding each channel adds far less to H's diagonal than damping does. G must see the same inputs.
                codes, scales = arithmetic.int8_rows(x.T)
                x, codes = x if y is None else (codes * scales).T, codes.contiguous()
                for rows in self._strips:
                    left = slice(rows.stop)
                    self._H[rows, left] += arithmetic.int8_linear(codes[rows], scales[rows], codes[left], scales[left])
            else:
                for rows in self._strips:
                    self._H[rows, : rows.stop] += x[:, rows].T @ x[:, : rows.stop]
            if y is not None:
                self.G += (y.flatten(0, 1) * weights).T @ x

    def hessian(self) -> Tensor:
        for rows in self._strips:
            self._H[: rows.start, rows] = self._H[rows, : rows.start].T
        return self._H
