"""Figures of serving, load tests and searches."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from shrinklab.records.loadtest import LoadTest
from shrinklab.records.tuning import Trial, Tuning, completed, pareto_front
from shrinklab.report.style import COLOURS, LIGHT, OTHERS, Chart, bars, chart

UNUSED = -0.2  # where a setting with no effect is drawn, on an axis from 0 to 1


def speeds(title: str, values: Mapping[str, float], unit: str) -> Chart:
    """Draw a bar for each value. The keys are `base` or a quantization type."""
    figure, (panel,) = chart(title, height=1.9)
    bars(panel, dict(values), [COLOURS[name] for name in values], unit)
    return figure


def load_test(record: LoadTest) -> Chart:
    figure, (throughput, cost, waits) = chart("Tokens a second", "Cost of a million tokens", "Latency as arrivals rise")
    models = list(dict.fromkeys(level.model for level in record.levels))
    for index, model in enumerate(models):
        levels = [level for level in record.levels if level.model == model]
        colour = {"base": COLOURS["base"], "quantized": COLOURS[record.quantization_type]}.get(
            levels[0].role, OTHERS[index % 4]
        )
        fixed, rated = [level for level in levels if level.users], [level for level in levels if level.rate]
        width = 0.8 / len(models)
        places = [position - 0.4 + (index + 0.5) * width for position in range(len(fixed))]
        for panel, heights, label in (
            (throughput, [level.output_tokens_per_s for level in fixed], "{:,.0f}"),
            (cost, [level.cost_per_million_tokens or 0 for level in fixed], "{:.2f}"),
        ):
            panel.bar_label(panel.bar(places, heights, width, color=colour, label=model), fmt=label)
            panel.set_xticks(range(len(fixed)), [level.load for level in fixed])
            panel.margins(y=0.12)
        waits.plot([level.rate for level in rated], [level.latency_p95_ms for level in rated], "o-", color=colour)
    waits.set(xlabel="requests offered a second", ylabel="95th percentile, ms", ylim=(0, None), xlim=(0, None))
    figure.legend(*throughput.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _positions(values: list[Any]) -> tuple[list[float], dict[float, str]]:
    """Place the values on an axis from 0 to 1, and return its labels too. Numbers are spaced by their logarithm.

    None, for a setting that a trial's method does not use, has a place below the axis.
    """
    if None in values:
        used, labels = _positions([value for value in values if value is not None])
        return [UNUSED if value is None else used.pop(0) for value in values], labels | {UNUSED: "unused"}
    if all(isinstance(value, float) and value > 0 for value in values) and min(values) < max(values):
        low, high = min(values), max(values)
        return [math.log(value / low) / math.log(high / low) for value in values], {0: f"{low:.3g}", 1: f"{high:.3g}"}
    names = sorted(
        {str(value) for value in values},
        key=lambda name: (not name.isdigit(), name.zfill(8) if name.isdigit() else name),
    )
    places = {name: index / (len(names) - 1) if len(names) > 1 else 0.5 for index, name in enumerate(names)}
    return [places[str(value)] for value in values], {place: name[:12] for name, place in places.items()}


def parallel_coordinates(record: Tuning) -> Chart:
    trials, colour = record.trials, COLOURS[record.quantization_type]
    done = completed(trials)
    best = min(done, key=lambda trial: trial.metrics["kl"])
    drawn = [trial for trial in trials if trial.parameters]
    names = list(dict.fromkeys(name for trial in (best, *drawn) for name in trial.parameters))
    axes = [_positions([trial.parameters.get(name) for trial in drawn]) for name in names]
    results, result_labels = _positions([trial.metrics["kl"] for trial in done])
    figure, (panel,) = chart("Each line is a trial. Bold: the best. Dotted: pruned. Dashed: failed", height=3.6)
    figure.set_figwidth(10)
    for index, trial in enumerate(drawn):
        heights = [places[index] for places, _ in axes] + ([results[done.index(trial)]] if trial in done else [])
        style = {"complete": "-", "failed": "--"}.get(trial.state, ":")
        panel.plot(
            heights, style, color=colour if trial in done else COLOURS["base"], linewidth=3.5 if trial is best else 1
        )
    for x, labels in enumerate([*(labels for _, labels in axes), result_labels]):
        panel.axvline(x, color=LIGHT, zorder=0)
        for y, text in labels.items():
            panel.text(x, y, text, ha="center", va="center", bbox={"facecolor": "white", "edgecolor": LIGHT, "pad": 2})
    panel.set_xticks(range(len(names) + 1), [*names, "kl"])
    panel.set(yticks=[], ylim=(UNUSED - 0.08, 1.08))
    panel.spines[:].set_visible(False)
    return figure


def trade_offs(record: Tuning) -> Chart:
    figure, panels = chart("Quality against size", "Quality against time")
    done, colour = completed(record.trials), COLOURS[record.quantization_type]
    for panel, cost, label in zip(panels, ("mb", "seconds"), ("MB", "seconds to quantize"), strict=True):
        for trials, style, name in ((done, "o", "trial"), (pareto_front(done, cost), "o-", "Pareto front")):
            points = ([trial.metrics[key] for trial in trials] for key in (cost, "kl"))
            panel.plot(*points, style, color=LIGHT if trials is done else colour, label=name, drawstyle="steps-post")
        panel.set(xlabel=label, ylabel="KL, nats a token")
    panels[1].legend()
    return figure


def experiments(trials: Mapping[str, list[Trial]], objective: str, direction: str) -> Chart:
    """Compare Katib Experiments by their best score so far, and by the time that a trial takes."""
    figure, (scores, times) = chart(f"Best {objective} so far", "Mean time of a trial")
    means = {}
    for (name, own), colour in zip(trials.items(), OTHERS, strict=False):
        done = completed(own)
        best = list(itertools.accumulate((t.metrics[objective] for t in done), max if direction == "maximize" else min))
        scores.step(range(1, len(best) + 1), best, "o-", where="post", color=colour, label=name)
        means[name] = sum(t.trial_seconds or t.metrics["seconds"] for t in done) / max(1, len(done))
    scores.set_xlabel("finished trials")
    scores.locator_params(axis="x", integer=True)
    scores.legend()
    bars(times, means, OTHERS[: len(means)], "seconds")
    return figure
