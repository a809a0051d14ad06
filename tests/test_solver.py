import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shrinklab.core import models
from shrinklab.quantization.matched import blocks, smoothing, solver

GRIDS = [
    solver.Grid(4, 32),
    solver.Grid(4, 32, scale_dtype=torch.float16),
    solver.Grid(8),
    solver.Grid(8, floating=True),
]


def loss(W, codes, scales, H):
    error = (W - solver.dequantize(codes, scales)).double()
    return (error @ H.double() * error).sum(1)


@st.composite
def layers(draw):
    """Weights and inputs, with dead channels, zero rows, outliers, and often fewer tokens than channels."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    width, tokens = 32 * draw(st.integers(1, 3)), draw(st.sampled_from([1, 8, 400]))
    W = torch.randn(6, width, generator=generator) * 10.0 ** draw(st.integers(-6, 1))
    X = torch.randn(tokens, width, generator=generator) @ torch.randn(width, width, generator=generator)
    X[:, : draw(st.sampled_from([0, 3, width]))] = 0
    X[:, -1] *= draw(st.sampled_from([1, 1000]))
    W[: draw(st.integers(0, 2))] = 0
    return W, X


@given(layers(), st.sampled_from(GRIDS))
def test_never_worse_than_plain_rounding_and_always_storable(layer, grid):
    W, X = layer
    codes, scales = solver.quantize(W, X.T @ X, grid, 0.01)
    assert codes.isfinite().all() and scales.isfinite().all() and (scales != 0).all()
    assert torch.equal(grid.round_(codes.clone()), codes) and torch.equal(scales.to(grid.scale_dtype).float(), scales)
    groups = W.view(*scales.shape, -1)
    plain = grid.storable(grid.covering_scales(groups))
    H = solver.damped(X.T @ X, 0.01)
    assert (loss(W, codes, scales, H) <= loss(W, grid.round_(groups / plain).flatten(1), plain[..., 0], H)).all()
    assert all(map(torch.equal, (codes, scales), solver.quantize(W, X.T @ X, grid, 0.01)))


@given(layers())
def test_the_ordered_factor_gives_the_hessian_back(layer):
    H = solver.damped(layer[1].T @ layer[1], 0.01)
    order, R = solver.ordered_factor(H)
    assert sorted(order.tolist()) == list(range(len(H))) and torch.equal(R, R.triu())
    assert H.diagonal()[order[-1]] == H.diagonal().min()
    assert (R @ R.T - H[order][:, order]).abs().max() <= 1e-5 * H.max()


@given(layers())
def test_retargeting_moves_towards_the_target(layer):
    W, X = layer
    target = (X + X.roll(1, 1) * 0.1) @ W.T
    moved = solver.retarget(W, X.T @ X, (target - X @ W.T).T @ X, 0.01)
    assert (target - X @ moved.T).norm() <= (target - X @ W.T).norm() * 1.0001


@given(layers())
def test_smoothing_is_finite_and_bounded(layer):
    W, X = layer
    source = torch.arange(W.shape[1]) // 2
    for s in (smoothing.solve(X, W, source), smoothing.smoothquant(X, W, source, 0.7)):
        assert len(s) == W.shape[1] // 2 and (s >= 1 / smoothing.LIMIT).all() and (s <= smoothing.LIMIT).all()


def test_the_sink_correction_restores_first_tokens_and_spares_the_rest():
    torch.manual_seed(0)
    W, X, grid = torch.randn(8, 64), torch.randn(2000, 64), solver.Grid(8)
    firsts = 0.1 * torch.randn(64) + 0.005 * torch.randn(16, 64)
    firsts[:, 5] = 100
    scales = grid.covering_scales(firsts)
    rounded = grid.round_(firsts / scales) * scales
    extra = solver.sink_correction(W, X.T @ X + firsts.T @ firsts, firsts, grid, 0.05)
    before, after = ((rounded @ weights.T - firsts @ W.T).norm() for weights in (W, W + extra))
    assert after < 0.1 * before and (X @ extra.T).norm() < 0.005 * (X @ W.T).norm()


def test_gptq_is_the_papers_algorithm_and_much_better_than_rounding():
    torch.manual_seed(0)
    W, X = torch.randn(8, 96).double(), (torch.randn(500, 96) @ torch.randn(96, 96)).double()
    H, scales, grid = solver.damped(X.T @ X, 0.01), torch.full((8, 96), 0.4).double(), solver.Grid(4)
    U, rest, expected = torch.linalg.cholesky(H.inverse(), upper=True), W.clone(), torch.empty_like(W)
    for j in range(96):
        expected[:, j] = grid.round_(rest[:, j] / 0.4)
        rest[:, j:] -= torch.outer((rest[:, j] - 0.4 * expected[:, j]) / U[j, j], U[j, j:])
    R = torch.linalg.cholesky(H.flip(0, 1)).flip(0, 1)
    assert torch.equal(solver.gptq(W.T.contiguous(), R, scales.T, grid).T, expected)
    assert loss(W, expected, scales, H).sum() < 0.7 * loss(W, grid.round_(W / 0.4), scales, H).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["llama", "granite", "qwen2", "qwen3", "mistral"])
def test_the_original_stream_is_the_models_own(tiny, monkeypatch, layout, dtype):
    """Multipliers, biases, sliding windows and padding all have to be right for this to hold."""
    monkeypatch.setattr(blocks, "working_dtype", lambda device: dtype)
    model = models.load_model(tiny(layout))
    rows = list(map(torch.arange, (60, 50, 7)))
    with torch.no_grad():
        batches = blocks.embed(model, rows, torch.device("cpu"))
        blocks.fit(model, batches, blocks.Options(solver.Grid(4, 32), 0.05, "mse", None))
        ours = model.model.norm(torch.cat([batch.original[batch.weights > 0] for batch in batches]))
        theirs = torch.cat([model.model(row[None]).last_hidden_state[0] for row in rows])
    assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 0.02) * theirs.norm()
