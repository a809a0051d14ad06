"""The figures of lesson 02."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shrinklab.report.style import COLOURS, LIGHT, OTHERS, Chart, bars, chart

METHODS = {"rtn": COLOURS["base"], "gptq": OTHERS[0], "matched": "black"}


def _histogram(values: Tensor, reach: float) -> tuple[list[float], list[float]]:
    return values.histc(120, -reach, reach).tolist(), torch.linspace(-reach, reach, 121).tolist()


def rounding(W: Tensor, Q: Tensor, bits_per_weight: float) -> Chart:
    """Draw one row before and after rounding, and all the errors. The layout is fixed, so that a slider is quick."""
    error = float((Q - W).norm() / W.norm())
    titles = (
        f"One row, at {bits_per_weight:.2f} bits a weight with scales",
        f"Rounding error: {error:.1%} of the weights",
    )
    figure, (weights, errors) = chart(*titles, height=2.6, layout=None)
    figure.subplots_adjust(0.03, 0.12, 0.98, 0.88, wspace=0.08)
    reach = float(W[0].abs().max())
    weights.stairs(*_histogram(W[0], reach), fill=True, color=LIGHT, label="original")
    weights.stairs(*_histogram(Q[0], reach), color=COLOURS["int4"], label="rounded")
    weights.legend(loc="upper left")
    errors.stairs(*_histogram(Q - W, reach / 3), fill=True, color=COLOURS["int4"])
    for panel in (weights, errors):
        panel.set_yticks([])
        panel.locator_params(axis="x", nbins=4)
    return figure


def channels(X: Tensor, W: Tensor, error: float) -> Chart:
    """Draw the peaks of the activations and the weights. X and W hold each channel's largest value."""
    figure, panels = chart(
        "Activations: each channel's peak",
        f"Weights. With both in int8, output error: {error:.2%}",
        height=2.6,
        layout=None,
    )
    figure.subplots_adjust(0.05, 0.18, 0.98, 0.88, wspace=0.15)
    for panel, peaks in zip(panels, (X, W), strict=True):
        panel.plot((peaks / peaks.median()).tolist(), color=COLOURS["int8"], linewidth=0.6)
        panel.set(xlabel="input channel (the median peak is 1)", ylim=(0, None))
        panel.locator_params(nbins=4)
    return figure


def grids(levels: Mapping[str, Tensor], weights: Tensor) -> Chart:
    figure, (places, gaps) = chart("Levels, under the weights that they must cover", "Gap to the next level")
    counts, edges = weights.histc(60, 0, 1), torch.linspace(0, 1, 61).tolist()
    places.stairs((2 * counts / counts.max()).tolist(), edges, fill=True, color=LIGHT)
    for index, (name, values) in enumerate(levels.items(), 1):
        places.vlines(values.tolist(), -0.6 * index, 0.4 - 0.6 * index, color=COLOURS[name], linewidth=0.6)
        gaps.loglog(values[1:].tolist(), values.diff().tolist(), color=COLOURS[name], label=name)
    places.set(xlabel="size, over the row's largest", yticks=[-0.4, -1.0], yticklabels=list(levels))
    gaps.set(xlabel="size, over the row's largest", xlim=(1e-3, 1), ylim=(1e-4, 0.2))
    # The plot style turns formulas off, so powers of ten are written out.
    for axis in (gaps.xaxis, gaps.yaxis):
        axis.set_major_formatter("{x:g}")
    gaps.legend()
    return figure


def errors(values: Mapping[str, float]) -> Chart:
    figure, (panel,) = chart("Error in the layer's output, on held-out text", height=2.2)
    bars(panel, {name: 100 * value for name, value in values.items()}, COLOURS["int4"], "percent", "{:.1f}")
    return figure


def drift(by_method: Mapping[str, Sequence[float]]) -> Chart:
    figure, (panel,) = chart("Error in the stream after each block, int4")
    for (method, values), marker in zip(by_method.items(), "s^o", strict=False):
        panel.plot(
            range(1, len(values) + 1), [100 * v for v in values], marker=marker, color=METHODS[method], label=method
        )
    panel.set(xlabel="block", ylabel="percent", ylim=(0, None))
    panel.legend(loc="lower right", ncols=3)
    return figure
