"""Smoothing for int8 activations: divide input channel j by s_j, and multiply the weights that read it by s_j.

Rounding a token's activations adds noise in proportion to its largest one, which the weights then pass on. Rounding a
row of weights does the same with the roles exchanged. So the output's noise is about

    peak²(X / s) ‖W s‖²  +  WEIGHT_SHARE peak²(W s) ‖X / s‖²

SmoothQuant guesses s from each channel's maximum. `solve` minimises this expression instead.
"""

from torch import Tensor

WEIGHT_SHARE = 0.5  # GPTQ cancels part of the weights' noise, and none of the activations'
ROUNDS = 8
SQUARINGS = 2
LIMIT = 64.0  # keeps smoothed float16 norms and scales in range, and dead channels harmless


def _peak_shares(squares: Tensor) -> Tensor:
    """Each column's part in the sum of the rows' peaks. The peak is softened, so a near miss also counts."""
    peaks = squares.amax(1, keepdim=True).clamp_(min=1e-30)
    nearness = (squares / peaks).clamp_(min=1e-4)
    for _ in range(SQUARINGS):
        nearness.square_()
    return (peaks / nearness.sum(1, keepdim=True))[:, 0] @ nearness


def _by_source(values: Tensor, source: Tensor) -> Tensor:
    """A row for each source channel. Unlike a scatter, this sums in the same order every time on a GPU."""
    return values[source.argsort(stable=True)].view(int(source.max()) + 1, -1)


def solve(X: Tensor, W: Tensor, source: Tensor) -> Tensor:
    """One scale for each channel of the layer before. Input j comes from channel source[j], which heads may share."""
    X2, W2, s2 = X.square(), W.square(), X.new_ones(int(source.max()) + 1)
    for _ in range(ROUNDS):
        x, w = X2 / s2[source], W2 * s2[source]
        x_peak, x_size, w_peak, w_size = _peak_shares(x), x.sum(0), WEIGHT_SHARE * _peak_shares(w), w.sum(0)
        # What each channel adds to the noise through 1 / s², and through s². At the minimum the two are equal.
        falling = _by_source(x_peak * w_size.sum() + w_peak.sum() * x_size, source).sum(1)
        rising = _by_source(x_peak.sum() * w_size + w_peak * x_size.sum(), source).sum(1)
        s2 = s2 * ((falling + 1e-30) / (rising + 1e-30)) ** (1 / (2**SQUARINGS + 1))
    return _bounded(s2.sqrt())


def smoothquant(X: Tensor, W: Tensor, source: Tensor, strength: float) -> Tensor:
    """SmoothQuant's own rule (Xiao et al., 2023), for when a strength is given."""
    x, w = (_by_source(m.abs().amax(0), source).amax(1) for m in (X, W))
    return _bounded((x + 1e-12) ** strength / (w + 1e-12) ** (1 - strength))


def _bounded(s: Tensor) -> Tensor:
    return (s / s.median()).clamp(1 / LIMIT, LIMIT)
