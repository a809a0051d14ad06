"""Matrix products, by the fastest means that the device has."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shrinklab import compat
from shrinklab.runtime import programs
from shrinklab.runtime.device import gpu_has_bfloat16, has_gpu

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
# torch 2.10, in the CUDA 12 lock, has no public call for the processor's flags.
_FLAGS = Path("/proc/cpuinfo").read_text(encoding="utf-8").split() if AVX512 else []
VNNI = "avx512_vnni" in _FLAGS  # without it, int8 products are slow


def limit_threads() -> None:
    """Give torch no more threads than the process has cores, unless a variable sets their number.

    torch counts the machine's cores, which a container's CPU limit does not hide.
    """
    chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if not chosen and (cores := programs.usable_cores()) < torch.get_num_threads():
        torch.set_num_threads(cores)


def working_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware multiplies it, and float32 elsewhere: emulation is four times slower."""
    if device.type != "cpu":
        return torch.bfloat16 if gpu_has_bfloat16() else torch.float32
    return torch.bfloat16 if AVX512 and "avx512_bf16" in _FLAGS else torch.float32


@contextmanager
def exact_for_bfloat16() -> Iterator[None]:
    """Let float32 products use bfloat16 or TF32 units. Their sums stay float32, so bfloat16 inputs lose nothing."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x weightᵀ + bias, with no gradient."""
    suited = AVX512 and x.is_cpu and weight.is_cpu and x.dtype == weight.dtype == torch.float32
    if suited and x.numel() > x.shape[-1] > 0:
        return compat.onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def int8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round to int8 codes with a scale for each row, as compressed-tensors rounds a token's activations."""
    scales = x.abs().amax(-1, keepdim=True).div_(127.5).clamp_(min=1e-30)
    return (x / scales).round_().clamp_(-128, 127).to(torch.int8), scales


def int8_linear(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """Compute `linear` on two matrices of codes. The sums are exact, and with VNNI three times as fast as float32's."""
    return compat.int8_matmul(x, weight.T).float().mul_(x_scales).mul_(weight_scales.T)


def has_fast_int8(device: torch.device) -> bool:
    return device.type == "cpu" and VNNI


class GramSums:
    """Running sums of Xᵀ X and Yᵀ X over batches of rows."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self._xx, self.yx = torch.zeros(inputs, inputs, device=device), torch.zeros(outputs, inputs, device=device)
        # Xᵀ X is symmetric, so each strip of its rows is summed only as far as the diagonal.
        height = min(512, max(192, inputs // 4))
        self._strips = [slice(start, start + height) for start in range(0, inputs, height)]

    def add(self, x: Tensor, y: Tensor | None) -> None:
        with exact_for_bfloat16():
            (self._add_in_int8 if has_fast_int8(x.device) else self._add_in_floats)(x, y)

    def _add_in_floats(self, x: Tensor, y: Tensor | None) -> None:
        for rows in self._strips:
            self._xx[rows, : rows.stop] += x[:, rows].T @ x[:, : rows.stop]
        if y is not None:
            self.yx += y.T @ x

    def _add_in_int8(self, x: Tensor, y: Tensor | None) -> None:
        """Rounding each channel adds far less to the diagonal than damping does. Both sums see the rounded inputs."""
        codes, scales = int8_rows(x.T)
        if y is not None:
            self.yx += y.T @ (codes * scales).T
        codes = codes.contiguous()
        for rows in self._strips:
            left = slice(rows.stop)
            self._xx[rows, left] += int8_linear(codes[rows], scales[rows], codes[left], scales[left])

    def xx(self) -> Tensor:
        for rows in self._strips:
            self._xx[: rows.start, rows] = self._xx[rows, : rows.start].T
        return self._xx


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


class _FastLinears(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and type(args[0]) is Tensor and not _needs_gradient(*args):
            return linear(*args)
        return func(*args, **(kwargs or {}))


def fast_linears() -> AbstractContextManager[Any]:
    """Make a model's layers use `linear`. Results differ from the default's only in the order of their sums."""
    return _FastLinears() if AVX512 and not has_gpu() else nullcontext()
