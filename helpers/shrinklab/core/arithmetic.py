"""Matrix products, by the fastest means that the device has."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
VNNI = AVX512 and bool(torch.cpu.get_capabilities().get("avx512_vnni"))  # without it, int8 products are slow


def working_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it, and float32 elsewhere: emulated bfloat16 is four times slower."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if AVX512 and torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


@contextmanager
def exact_for_bfloat16() -> Iterator[None]:
    """Lets float32 products use bfloat16 or TF32 units. Their sums stay float32, so bfloat16 inputs lose nothing."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x weightᵀ + bias, with no gradient. torch's default for float32, MKL, leaves an AMD's AVX-512 unused."""
    suited = AVX512 and x.is_cpu and weight.is_cpu and x.dtype == weight.dtype == torch.float32
    if suited and x.numel() > x.shape[-1] > 0:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def int8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each row, as compressed-tensors rounds a token's activations."""
    scales = x.abs().amax(-1, keepdim=True).div_(127.5).clamp_(min=1e-30)
    return (x / scales).round_().clamp_(-128, 127).to(torch.int8), scales


def int8_linear(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """`linear` of two matrices of codes. The sums are exact, and with VNNI three times as fast as float32's."""
    return torch._int_mm(x, weight.T).float().mul_(x_scales).mul_(weight_scales.T)


def _learning(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


class _FastLinears(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and type(args[0]) is Tensor and not _learning(*args):
            return linear(*args)
        return func(*args, **(kwargs or {}))


def fast_linears() -> AbstractContextManager[Any]:
    """A model's layers use `linear`. Results differ from the default's in the order of their sums alone."""
    return _FastLinears() if AVX512 and not torch.cuda.is_available() else nullcontext()
