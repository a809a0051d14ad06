"""The mathematics of `matched`, for one linear layer, as functions of tensors.

A layer computes X Wᵀ. Its inputs X already carry the error of the quantized layers before it, and T is the output that
would put the model back on the original's track. Two sums over the calibration tokens say all that matters:

    H = Xᵀ X              how the inputs vary together (the Hessian)
    C = (T - X Wᵀ)ᵀ X     how the error in the output varies with them

`retarget` moves W towards T. `quantize` then rounds it, keeping tr((W - Q) H (W - Q)ᵀ) small.
"""

import torch
from torch import Tensor

from shrinklab.quantization.matched import columns
from shrinklab.quantization.matched.grid import Grid
from shrinklab.runtime.arithmetic import linear

STEP = 0.6  # the share of the repair that is made: all of it would fit the calibration text too closely
RIDGE = 3.0  # the repair's damping, as a multiple of the rounding's
CHUNKS = 16  # steps in which the columns are put in order
CLIPS = (1.0, 1.05, 0.95, 0.9, 0.85, 0.8)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.to(scales.dtype).view(*scales.shape, -1) * scales[..., None]).flatten(1)


def damped(H: Tensor, fraction: float) -> Tensor:
    """Add a fraction of H's mean diagonal to its diagonal, which curbs overfitting and makes H invertible."""
    return H.diagonal_scatter(H.diagonal() + fraction * H.diagonal().mean() + 1e-20)


def retarget(W: Tensor, H: Tensor, C: Tensor, dampening: float) -> Tensor:
    """Move W towards the target, by ridge regression of the output's error on the inputs."""
    return W + STEP * torch.cholesky_solve(C.T, torch.linalg.cholesky(damped(H, RIDGE * dampening))).T


def ordered_factor(H: Tensor) -> tuple[Tensor, Tensor]:
    """Choose an order for the columns, and return it with the upper triangular R with H = R Rᵀ in that order.

    Last come the columns whose error costs least, given those after them, since nothing is left to absorb theirs.
    This is Cholesky's method, run from the end, which at each step takes the columns that have least variance left.
    """
    size, variance = -(-len(H) // CHUNKS), H.diagonal().clone()
    order, R = torch.arange(len(H), device=H.device), torch.empty_like(H)
    for end in range(len(H), 0, -size):
        start = max(0, end - size)
        order[:end] = left = order[variance[order[:end]].argsort(descending=True, stable=True)]
        done = R[left, end:]
        unexplained = H[left[start:]][:, left].T - linear(done, done[start:])
        corner = torch.linalg.cholesky(unexplained[start:].flip(0, 1)).flip(0, 1)
        R[left, start:end] = found = torch.linalg.solve_triangular(corner.T, unexplained, upper=False, left=False)
        variance[left] -= found.square_().sum(1)
    return order, R[order].triu_()


def choose_scales(W: Tensor, cost: Tensor, grid: Grid, clips: tuple[float, ...]) -> Tensor:
    """For each group, choose the scale with the least rounding error, where an error in column j costs cost[j]."""
    groups = W.view(len(W), -1, grid.group_size or W.shape[1])
    candidates = grid.storable(grid.covering_scales(groups) * W.new_tensor(clips))
    if len(clips) == 1:
        return candidates[..., 0]
    errors = [
        grid.round_(groups / scale).mul_(scale).sub_(groups).square_().mul_(cost.view(groups.shape[1:])).sum(-1)
        for scale in candidates.split(1, -1)
    ]
    return candidates.gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))[..., 0]


def gptq(W: Tensor, R: Tensor, scales: Tensor, grid: Grid) -> Tensor:
    """Round one column at a time, and let the later ones make up for its error (Frantar et al., 2023).

    H = R Rᵀ with R upper triangular. Column j is then best rounded from W_j + Σ_{i<j} (W_i - Q_i) R_ij / R_jj, which is
    the paper's update with no need for H's inverse. W and scales come transposed, so that a column is contiguous.
    """
    codes, errors, size = W.clone(), torch.empty_like(W), columns.block_size(W)
    for start in range(0, len(W), size):
        # Pass on the errors of the last 1, 2, 4... blocks to as many that follow. Most of the work is then in a few
        # large products, and every block gets the errors of all before it.
        reach = size * (start // size & -(start // size))
        before, after, block = slice(start - reach, start), slice(start, start + reach), slice(start, start + size)
        codes[after] += linear((R[before, after] / R.diagonal()[after]).T, errors[before].T)
        shares = (R[block, block] / R.diagonal()[block]).triu_(1)
        columns.round_block_(codes[block], W[block], shares, scales[block], grid, errors[block])
    return codes


def polish(W: Tensor, H: Tensor, codes: Tensor, scales: Tensor, grid: Grid) -> Tensor:
    """Choose each code again, now that all the others are known. Transposed, as in `gptq`."""
    pull, errors, size = H / H.diagonal()[:, None], (W - codes * scales).contiguous(), columns.block_size(W)
    for start in range(0, len(W), size):
        block = slice(start, start + size)
        before, changes = codes[block] * scales[block], torch.empty_like(codes[block])
        codes[block] = torch.addmm(before, pull[block], errors)
        columns.round_block_(codes[block], before, pull[block, block].T.triu(1), scales[block], grid, changes)
        errors[block] += changes
    return codes


def refit_scales(W: Tensor, H: Tensor, codes: Tensor, scales: Tensor, grid: Grid) -> Tensor:
    """Choose each group's scale again by least squares, now that its codes are known."""
    scales, errors, width = scales.clone(), W - dequantize(codes, scales), W.shape[1] // scales.shape[1]
    for index, scale in enumerate(scales.T):
        group = slice(index * width, (index + 1) * width)
        own = codes[:, group]
        slope, curvature = (errors @ H[:, group] * own).sum(1), (own @ H[group, group] * own).sum(1)
        change = grid.storable(scale + slope / curvature.clamp(min=1e-30)) - scale
        scale += change
        errors[:, group] -= own * change[:, None]
    return scales


def quantize(
    W: Tensor, H: Tensor, grid: Grid, dampening: float, search: str = "imatrix_mse", sweeps: int = 0
) -> tuple[Tensor, Tensor]:
    """Find codes and scales for W. A row on which plain rounding does better keeps that."""
    H = damped(H, dampening)
    order, R = ordered_factor(H)
    restore = order.argsort()
    cost = R.diagonal().square()[restore] if search == "imatrix_mse" else torch.ones_like(H[0])
    scales = choose_scales(W, cost, grid, CLIPS[:1] if search == "minmax" or grid.bits == 8 else CLIPS)
    width = W.shape[1] // scales.shape[1]
    codes = gptq(W.T.contiguous()[order], R, scales.T.contiguous()[order // width], grid)[restore].T.contiguous()
    for _ in range(sweeps):
        scales = refit_scales(W, H, codes, scales, grid)
        codes = polish(W.T, H, codes.T.contiguous(), scales.T.repeat_interleave(width, 0), grid).T.contiguous()

    plain_scales = grid.storable(grid.covering_scales(W.view(*scales.shape, width)))
    plain_codes = grid.round_(W.view(*scales.shape, width) / plain_scales).flatten(1)
    own, plain = dequantize(codes, scales).sub_(W), dequantize(plain_codes, plain_scales[..., 0]).sub_(W)
    keep = linear(plain - own, H).mul_(plain + own).sum(1, keepdim=True) >= 0  # p H pᵀ - o H oᵀ, in one product
    return torch.where(keep, codes, plain_codes), torch.where(keep, scales, plain_scales[..., 0])
