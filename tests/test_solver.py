import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shrinklab.models import loading
from shrinklab.quantization.matched import attention_sinks, blocks, smoothing, solver
from shrinklab.quantization.matched.fitter import Options
from shrinklab.quantization.matched.sums import Sums
from shrinklab.runtime import arithmetic

CPU = torch.device("cpu")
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


def test_first_tokens_weigh_most_where_later_layers_lean_on_them(tiny):
    model, rows = loading.load_model(tiny("llama")), list(torch.arange(240).view(12, 20))
    block, device = model.model.layers[-1], torch.device("cpu")
    before = attention_sinks.weights(model, rows, device)
    louder = torch.tensor([0.01] + [0.0001] * 19)[:, None]
    block.mlp.register_forward_hook(lambda _, __, output: output * louder.to(output.dtype))
    after = attention_sinks.weights(model, rows, device)
    assert len(before) == 2 * len(model.model.layers) and before[block.post_attention_layernorm] < 0.1
    assert max(after, key=after.get) is block.post_attention_layernorm and after[block.post_attention_layernorm] > 10


def test_a_weighted_first_token_has_its_huge_channel_smoothed_away(tiny):
    def peak(weight):
        model, rows = loading.load_model(tiny("llama")), list(torch.arange(1, 1 + 8 * 30).view(8, 30))
        norm = model.model.layers[0].input_layernorm
        with torch.no_grad():
            model.get_input_embeddings().weight[[row[0] for row in rows], 5] = 100
            batches = blocks.embed(model, rows, CPU, blocks.Streams(2, CPU))
            first = batches[0].quantized[0, 0].clone()
            options = Options(solver.Grid(8), 0.05, "mse", smoothing.solve, sink_weights={norm: weight})
            blocks.fit(model, batches, options)
            return norm(first).abs().max() / norm(first).abs().median()

    assert peak(10) < 0.6 * peak(0)


@pytest.mark.parametrize("vnni", sorted({False, arithmetic.VNNI}))
def test_sums_are_those_of_the_weighted_tokens(monkeypatch, vnni):
    monkeypatch.setattr(arithmetic, "VNNI", vnni)
    torch.manual_seed(0)
    x, y, weights = torch.randn(4, 100, 448) * torch.logspace(-2, 3, 448), torch.randn(4, 100, 8), torch.rand(4, 100)
    x[..., 7] = 0
    sums = Sums(448, 8, torch.device("cpu"), every=0)
    for batch in zip(x.split(2), y.split(2), weights.split(2), strict=True):
        sums.add(*batch)
    X, Y = ((each * weights[..., None]).flatten(0, 1) for each in (x, y))
    sizes = X.norm(dim=0)
    assert ((sums.hessian() - X.T @ X).abs() <= 0.01 * sizes * sizes[:, None]).all()
    assert ((sums.G - Y.T @ X).abs() <= 0.01 * sizes * Y.norm(dim=0)[:, None]).all()


def test_gptq_is_the_papers_algorithm_and_much_better_than_rounding():
    torch.manual_seed(0)
    W, X = torch.randn(8, 216).double(), (torch.randn(500, 216) @ torch.randn(216, 216)).double()
    H, scales, grid = solver.damped(X.T @ X, 0.01), torch.full((8, 216), 0.4).double(), solver.Grid(4)
    U, rest, expected = torch.linalg.cholesky(H.inverse(), upper=True), W.clone(), torch.empty_like(W)
    for j in range(216):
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
    model = loading.load_model(tiny(layout))
    rows = list(map(torch.arange, (60, 50, 7)))
    with torch.no_grad():
        batches = blocks.embed(model, rows, CPU, blocks.Streams(2, CPU))
        blocks.fit(model, batches, Options(solver.Grid(4, 32), 0.05, "mse", None))
        ours = model.model.norm(torch.cat([batch.original[batch.weights > 0] for batch in batches]))
        theirs = torch.cat([model.model(row[None]).last_hidden_state[0] for row in rows])
    assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 0.02) * theirs.norm()
