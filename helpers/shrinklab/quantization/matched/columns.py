"""The innermost step of the solver: rounding a block of columns in turn, each making up for those before it.

Every matrix comes transposed, so that a column of weights is contiguous.
With Q = codes * scales, column j is rounded from

    pending_j + Σ_{i<j} (W_i - Q_i) shares_ij
"""

import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq import gptq_quantize
from torch import Tensor

from shrinklab.quantization.matched.grid import Grid


def block_size(W: Tensor) -> int:
    """Return how many columns to round between two updates of all the rest."""
    return 32 if W.is_cpu else 256


def round_block_(pending: Tensor, W: Tensor, shares: Tensor, scales: Tensor, grid: Grid, errors: Tensor) -> None:
    """Replace `pending` with the codes, and `errors` with W - Q. `shares` is strictly upper triangular."""
    (in_a_loop if W.is_cpu else in_one_kernel)(pending, W, shares, scales, grid, errors)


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
    pending.copy_(grid.round_(Q.div_(scales)))
    torch.addcmul(W, pending, scales, value=-1, out=errors)
