"""Smoothing for int8 activations: divide input channel j by s_j, and multiply the weights that read it by s_j.

Rounding a token's activations adds noise in proportion to its largest one, which the weights then pass on. Rounding a
row of weights does the same with the roles exchanged. So the output's noise is about

    peak²(X / s) ‖W s‖²  +  WEIGHT_SHARE peak²(W s) ‖X / s‖²

SmoothQuant guesses s from each channel's maximum. `solve` minimises this expression instead.
"""

from torch import Tensor

WEIGHT_SHARE = 0.5  # GPTQ cancels part of the weights' noise, and none of the activations'
ROUNDS = 8
LIMIT = 64.0  # keeps smoothed float16 norms and scales in range, and dead channels harmless


class _Rows:
    """The squares of a matrix whose columns are scaled. A row's peak is its 8-norm, so that a near miss also counts."""

    def __init__(self, matrix: Tensor) -> None:
        squares = matrix.square()
        self._sizes, self._largest = squares.sum(0), squares.amax(1).clamp_(min=1e-30)
        self._powers = squares.div_(self._largest[:, None]).clamp_(min=1e-6).square_().square_()

    def shares(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """Return each column's share in the sum of the rows' peaks, and in the sum of everything."""
        sums = self._powers @ factors**4
        return (self._largest / sums**0.75) @ self._powers * factors**4, self._sizes * factors


def _by_source(values: Tensor, source: Tensor) -> Tensor:
    """Group values into a row for each source channel. Unlike a scatter, this sums in a fixed order on a GPU."""
    return values[source.argsort(stable=True)].view(int(source.max()) + 1, -1)


def solve(X: Tensor, W: Tensor, source: Tensor) -> Tensor:
    """Find a factor for each channel of the layer before. Input j comes from channel source[j]; heads may share one."""
    inputs, weights, s = _Rows(X), _Rows(W), X.new_ones(int(source.max()) + 1)
    for _ in range(ROUNDS):
        (x_peak, x_size), (w_peak, w_size) = inputs.shares(s[source] ** -2), weights.shares(s[source] ** 2)
        w_peak *= WEIGHT_SHARE
        # What each channel adds to the noise through 1 / s², and through s². At the minimum the two are equal.
        falling = _by_source(x_peak * w_size.sum() + w_peak.sum() * x_size, source).sum(1)
        rising = _by_source(x_peak.sum() * w_size + w_peak * x_size.sum(), source).sum(1)
        s = _bounded(s * ((falling + 1e-30) / (rising + 1e-30)) ** 0.1)
    return s


def smoothquant(X: Tensor, W: Tensor, source: Tensor, strength: float) -> Tensor:
    """Find the factors by SmoothQuant's own rule (Xiao et al., 2023), for when a strength is given."""
    x, w = (_by_source(m.abs().amax(0), source).amax(1) for m in (X, W))
    return _bounded((x + 1e-12) ** strength / (w + 1e-12) ** (1 - strength))


def _bounded(s: Tensor) -> Tensor:
    return (s / s.median()).clamp(1 / LIMIT, LIMIT)
