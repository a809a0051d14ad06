"""The solver's innermost step. With no GPU, llmcompressor runs its kernel's reference implementation."""

import pytest
import torch
from rigs import on_gpu

from shrinklab.quantization.matched import columns, solver
from shrinklab.quantization.matched.grid import Grid
from shrinklab.runtime import device


@pytest.mark.parametrize("grid", [Grid(4, 32), Grid(8), Grid(8, floating=True)], ids=["int4", "int8", "fp8"])
@pytest.mark.parametrize("sweeps", [0, 2])
def test_the_kernel_chooses_the_codes_that_the_loop_does(monkeypatch, grid, sweeps):
    torch.manual_seed(0)
    W, X = torch.randn(40, 352), torch.randn(900, 352) @ (torch.eye(352) + 0.2 * torch.randn(352, 352))
    W, H = W.to(device.current()), (X.T @ X).to(device.current())
    monkeypatch.setattr(columns, "block_size", lambda _: 256)
    results = []
    for rounding in (columns.in_a_loop, columns.in_one_kernel):
        monkeypatch.setattr(columns, "round_block_", rounding)
        codes, scales = solver.quantize(W, H, grid, 0.01, sweeps=sweeps)
        error = W - solver.dequantize(codes, scales)
        results.append((codes, (error @ H * error).sum().item()))
    (expected, expected_loss), (codes, loss) = results
    assert bool((scales < 0).any()) == (grid.bits == 4)
    # A tie that falls the other way changes the rest of its row.
    assert (codes == expected).all(1).float().mean() >= 0.85 and loss == pytest.approx(expected_loss, rel=0.01)


def crash(*_, **__):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("grid", [Grid(4, 32), Grid(8), Grid(8, floating=True)], ids=["int4", "int8", "fp8"])
def test_a_kernel_that_fails_or_gives_other_codes_is_not_used(monkeypatch, grid):
    stock, works = columns.gptq_quantize.gptq_block_update, columns.kernel_works.__wrapped__
    assert works(device.current(), grid)
    for broken in (
        crash,
        lambda W, U, *rest, **more: stock(W, U.tril(), *rest, **more),  # passes no error on
        lambda W, U, Q, *_, **__: Q.fill_(torch.nan),
    ):
        monkeypatch.setattr(columns.gptq_quantize, "gptq_block_update", broken)
        assert not works(device.current(), grid)


@pytest.mark.slow
def test_solving_granite_on_a_gpu_takes_no_launch_or_wait_for_each_column():
    counts, weight_columns = on_gpu.run("solver_launches"), 40 * (3 * 2048 + 8192)
    assert counts["launches"] < weight_columns / 5 and counts["waits"] < weight_columns / 100
