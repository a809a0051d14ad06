"""Figures of serving, load tests and searches."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from shrinklab.records.loadtest import LoadLevel, LoadTest
from shrinklab.records.tuning import Trial, Tuning, completed, pareto_front
from shrinklab.report.style import COLOURS, LIGHT, OTHERS, Chart, bars, chart

UNUSED = -0.2  # where a setting with no effect is drawn, on an axis from 0 to 1
FAILED = "#B00020"


def speeds(title: str, values: Mapping[str, float], unit: str) -> Chart:
    """Draw a bar for each value. The keys are `base` or a quantization type."""
    figure, (panel,) = chart(title, height=1.9)
    bars(panel, dict(values), [COLOURS[name] for name in values], unit)
    return figure


def load_test(record: LoadTest) -> Chart:
    """Draw throughput and cost with fixed users, and latency as the load rises. Each panel marks its failures."""
    by_rate = any(level.rate for level in record.levels)
    titles = ("Tokens a second", "Cost of a million tokens", f"Latency as {'arrivals' if by_rate else 'users'} rise")
    figure, (throughput, cost, waits) = chart(*titles, height=3.4)
    models = list(dict.fromkeys(level.model for level in record.levels))
    colours = {"base": COLOURS["base"], "quantized": COLOURS[record.quantization_type]}
    for index, model in enumerate(models):
        levels = [level for level in record.levels if level.model == model]
        colour, fixed = colours.get(levels[0].role, OTHERS[index % 4]), [level for level in levels if level.users]
        width = 0.8 / len(models)
        places = [position - 0.4 + (index + 0.5) * width for position in range(len(fixed))]
        for panel, heights, label in (
            (throughput, [level.output_tokens_per_s for level in fixed], "{:,.0f}"),
            (cost, [level.cost_per_million_tokens for level in fixed], "{:.2f}"),
        ):
            drawn = panel.bar(places, [height or 0 for height in heights], width, color=colour, label=model)
            panel.bar_label(drawn, ["" if height is None else label.format(height) for height in heights])
            panel.bar_label(drawn, [level.failures for level in fixed], padding=14, rotation=90, color=FAILED)
            panel.set_xticks(range(len(fixed)), [level.load for level in fixed])
            panel.margins(y=1.1 if any(level.errors for level in record.levels if level.users) else 0.12)
        _latencies(waits, [level for level in levels if bool(level.rate) == by_rate], colour)
    waits.margins(0.12)
    waits.set(xlabel="requests offered a second" if by_rate else "users", ylim=(0, None), xlim=(0, None))
    waits.set_ylabel("ms: the median, up to the slowest")
    if errors := sum(level.errors for level in record.levels):
        total = sum(level.requests for level in record.levels)
        figure.suptitle(f"{errors:,} of {total:,} requests failed. Only whole answers are drawn.", color=FAILED)
    handles, labels = throughput.get_legend_handles_labels()
    if any(level.latency_p95_ms for level in record.levels if bool(level.rate) == by_rate):
        handles, labels = [*handles, *waits.plot([], "v", color="black")], [*labels, "95th percentile, from 20 answers"]
    figure.legend(handles, labels, loc="outside lower center", ncols=4)
    return figure


def _latencies(panel: Any, levels: list[LoadLevel], colour: str) -> None:
    loads = [level.rate or level.users for level in levels]
    medians = [level.latency_p50_ms or level.latency_max_ms or math.nan for level in levels]
    panel.plot(loads, medians, "o-", color=colour)
    panel.fill_between(loads, medians, [level.latency_max_ms or math.nan for level in levels], color=colour, alpha=0.2)
    panel.plot(loads, [level.latency_p95_ms or math.nan for level in levels], "v", color=colour)
    for load, level in zip(loads, levels, strict=True):
        if level.errors:
            place = (load, level.latency_p50_ms or level.latency_max_ms or 0)
            panel.plot(*place, "x", color=colour, markersize=11, markeredgewidth=2, clip_on=False)
            panel.annotate(level.failures, place, (0, 9), textcoords="offset points", ha="center", color=FAILED)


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
