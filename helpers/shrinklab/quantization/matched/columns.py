"""The innermost step of the solver: rounding a block of columns in turn, each making up for those before it.

Every matrix comes transposed, so that a column of weights is contiguous.
With Q = codes * scales, column j is rounded from

    pending_j + Σ_{i<j} (W_i - Q_i) shares_ij
"""

import functools
import logging

import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq import gptq_quantize
from torch import Tensor

from shrinklab.quantization.matched.grid import Grid
from shrinklab.runtime import memory

KERNEL_COLUMNS = 256  # the most that the kernel takes


def block_size(W: Tensor) -> int:
    """Return how many columns to round between two updates of all the rest."""
    return 32 if W.is_cpu else KERNEL_COLUMNS


def round_block_(pending: Tensor, W: Tensor, shares: Tensor, scales: Tensor, grid: Grid, errors: Tensor) -> None:
    """Replace `pending` with the codes, and `errors` with W - Q. `shares` is strictly upper triangular."""
    rounding = in_one_kernel if not W.is_cpu and kernel_works(W.device, grid) else in_a_loop
    rounding(pending, W, shares, scales, grid, errors)


@functools.cache
def kernel_works(device: torch.device, grid: Grid) -> bool:
    """Tell whether the kernel runs on this device, and agrees with the loop. Triton compiles it anew for each GPU."""
    generator = torch.Generator().manual_seed(0)
    W, shares = (torch.randn(KERNEL_COLUMNS, n, generator=generator).to(device) for n in (32, KERNEL_COLUMNS))
    shares, scales = shares.triu_(1).div_(32), grid.covering_scales(W.T).T.expand_as(W).contiguous()
    expected, codes = W.clone(), W.clone()
    in_a_loop(expected, W, shares, scales, grid, torch.empty_like(W))
    try:
        in_one_kernel(codes, W, shares, scales, grid, torch.empty_like(W))
    except Exception as error:
        if memory.is_exhausted(error):
            raise
        logging.getLogger(__name__).warning("The GPTQ kernel failed, so the slower loop is used.", exc_info=True)
        return False
    if (codes - expected).nan_to_num(1).abs().clamp(max=1).mean() > 0.05:  # a few ties may fall the other way
        logging.getLogger(__name__).warning("The GPTQ kernel gave other codes, so the slower loop is used.")
        return False
    return True


def in_a_loop(pending: Tensor, W: Tensor, shares: Tensor, scales: Tensor, grid: Grid, errors: Tensor) -> None:
    """Round with five operations a column. On a GPU, launching them would take far longer than running them."""
    for code, weight, scale, error, share in zip(pending, W, scales, errors, shares, strict=True):
        torch.addcmul(weight, grid.round_(code.div_(scale)), scale, value=-1, out=error)
        pending.addr_(share, error)


def in_one_kernel(pending: Tensor, W: Tensor, shares: Tensor, scales: Tensor, grid: Grid, errors: Tensor) -> None:
    """Round with llmcompressor's Triton kernel, which follows the GPTQ paper's form of the same update.

    That form takes U = (I + shares)⁻¹, and starts from the weights W + Uᵀ (pending - W). The kernel has no negative
    scales, but a zero point of -1 on the positive scale gives the same levels.
    """
    identity = torch.eye(len(W), device=W.device, dtype=W.dtype)
    U = torch.linalg.solve_triangular(shares, identity, upper=True, unitriangular=True)
    start, Q = torch.addmm(W, U.T, pending - W), torch.empty_like(W)
    gptq_quantize.gptq_block_update(
        start.T[None],
        U[None],
        Q.T[None],
        errors.T[None],
        torch.empty_like(W).T[None],
        scale=scales.abs().T[None],
        zero_point=scales.sign().clamp_(max=0).T[None],
        global_scale=None,
        g_idx=torch.arange(len(W), device=W.device)[None],
        quant_args=QuantizationArgs(
            num_bits=grid.bits, type="float" if grid.floating else "int", symmetric=grid.floating, group_size=1
        ),
        i1=0,
    )
    grid.round_(torch.div(Q, scales, out=pending))
    torch.addcmul(W, pending, scales, value=-1, out=errors)
