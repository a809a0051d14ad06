"""Figures of the stages' records."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from shrinklab.records import JsonObject, StageResult
from shrinklab.records.evaluation import Evaluation
from shrinklab.records.loadtest import LoadTest
from shrinklab.records.model import Quantization, SourceModel
from shrinklab.records.storage import Upload
from shrinklab.records.tuning import Tuning
from shrinklab.report import plots_results
from shrinklab.report.style import COLOURS, LIGHT, Chart, bars, chart


def where_the_bytes_are(record: SourceModel) -> Chart:
    figure, (parts, sizes) = chart("Where the bytes are", "Predicted size")
    by_part = {name: size / 1e6 for name, size in sorted(record.bytes_by_part.items(), key=lambda item: -item[1])}
    labels = {
        name if name in ("mlp", "attention") else f"{name}\n(not quantized)": size for name, size in by_part.items()
    }
    bars(parts, labels, [LIGHT if "\n" in name else COLOURS["base"] for name in labels], "MB", "{:,.1f}")
    predicted = {name: size / 1e6 for name, size in {"base": record.bytes, **record.predicted_bytes}.items()}
    bars(sizes, predicted, [COLOURS[name] for name in predicted], "MB")
    return figure


def sizes(record: Quantization) -> Chart:
    scheme = record.plan.quantization_type
    figure, (panel,) = chart("Size of the weights", height=2.2)
    values = {
        "base": record.base_bytes,
        f"{scheme}, predicted": record.predicted_bytes,
        f"{scheme}, saved": record.bytes,
    }
    bars(panel, {name: size / 1e6 for name, size in values.items()}, [COLOURS["base"], LIGHT, COLOURS[scheme]], "MB")
    return figure


def evaluation(record: Evaluation) -> Chart:
    scheme, closeness, limits = record.plan.quantization_type, record.closeness, record.verdict.limits
    paired = [row for row in record.scores if row.interval]
    titles = ["Divergence from the base", "Perplexity", *(["Change in score, 95% interval"] if paired else [])]
    figure, (rows, perplexity, *tasks) = chart(*titles)
    rows.bar(range(1, len(closeness.kl_by_row) + 1), closeness.kl_by_row, color=COLOURS[scheme])
    rows.axhline(limits.max_kl, color="black", linestyle="--", linewidth=1, label="limit on the mean")
    rows.set(xlabel="held-out row", ylabel="KL, nats a token", xticks=[], ylim=(0, 1.25 * rows.get_ylim()[1]))
    rows.legend(loc="upper right")
    values = {"base": closeness.base_perplexity, scheme: closeness.perplexity}
    bars(perplexity, values, [COLOURS[name] for name in values], "lower is better", "{:.4g}")
    for panel in tasks:
        names = [f"{row.task}\n{row.metric}" for row in paired]
        panel.hlines(names, *zip(*(row.interval for row in paired), strict=True), color=COLOURS[scheme], linewidth=2)
        panel.plot([row.quantized - row.base for row in paired], names, "o", color=COLOURS[scheme])
        panel.axvline(0, color=LIGHT, zorder=0)
        for sign in {-1 if row.higher_is_better else 1 for row in paired}:
            panel.axvline(sign * limits.max_score_drop, color="black", linestyle="--", linewidth=1)
        panel.locator_params(axis="x", nbins=3)
        panel.set(xlabel="dashed: the limit", ylim=(len(names) - 0.5, -0.5))
    return figure


def uploads(records: Mapping[str, Upload], scheme: str) -> Chart:
    figure, (panel,) = chart("Bytes that crossed the network", height=2.2)
    sent = {name: record.bytes_sent / 1e6 for name, record in records.items()}
    stored = {"in the bucket": next(iter(records.values())).bytes / 1e6}
    bars(panel, stored | sent, [LIGHT] + [COLOURS[scheme]] * len(sent), "MB")
    return figure


def graph(compiled: Path) -> Chart:
    """Draw a compiled pipeline's steps, in the order that its YAML gives them."""
    spec = next(yaml.safe_load_all(compiled.read_bytes()))
    boxes: list[tuple[str, int, bool]] = []
    arrows: list[tuple[int, int]] = []

    def walk(tasks: JsonObject, before: list[int]) -> list[int]:
        ends: dict[str, list[int]] = {}
        while len(ends) < len(tasks):
            name, task = next(
                (n, t) for n, t in tasks.items() if n not in ends and set(t.get("dependentTasks", ())) <= set(ends)
            )
            after = [box for other in task.get("dependentTasks", ()) for box in ends[other]] or before
            component = spec["components"][task["componentRef"]["name"]]
            if "dag" in component:
                ends[name] = walk(component["dag"]["tasks"], after)
                continue
            resources = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"].get(
                "resources", {}
            )
            column = max((boxes[box][1] + 1 for box in after), default=0)
            label = task["taskInfo"]["name"] + ("\n(always)" if "triggerPolicy" in task else "")
            arrows.extend((box, len(boxes)) for box in after if boxes[box][1] == column - 1)
            ends[name] = [len(boxes)]
            boxes.append((label, column, "accelerator" in resources))
        waited_for = {other for task in tasks.values() for other in task.get("dependentTasks", ())}
        return [box for name in ends if name not in waited_for for box in ends[name]]

    walk(spec["root"]["dag"]["tasks"], [])
    places = [
        (column, -sum(other[1] == column for other in boxes[:index])) for index, (_, column, _) in enumerate(boxes)
    ]
    depth = 1 - min(y for _, y in places)
    figure, (panel,) = chart(
        f"{spec['pipelineInfo']['name']}: dark steps hold an accelerator", height=0.7 + 0.7 * depth
    )
    figure.set_figwidth(10)
    box = {"boxstyle": "round,pad=0.6", "edgecolor": "none"}
    drawn = [
        panel.text(*place, label, ha="center", va="center", color="white" if dark else "black",
                   bbox=box | {"facecolor": "#333333" if dark else "#EEEEEE"})
        for place, (label, _, dark) in zip(places, boxes, strict=True)
    ]  # fmt: skip
    for start, end in arrows:
        style = {"arrowstyle": "->", "patchA": drawn[start].get_bbox_patch(), "patchB": drawn[end].get_bbox_patch()}
        panel.annotate("", places[end], places[start], arrowprops=style)
    panel.set(xlim=(-0.5, max(x for x, _ in places) + 0.5), ylim=(0.5 - depth, 0.5))
    panel.axis("off")
    return figure


def fits(obstacles: Mapping[str, Mapping[str, str]]) -> Chart:
    """Draw, for each placement, the nodes that would take it."""
    nodes = list(next(iter(obstacles.values())))
    figure, (panel,) = chart("Where each placement can run", height=1.2 + 0.45 * len(obstacles))
    for y, row in enumerate(obstacles.values()):
        for x, node in enumerate(nodes):
            panel.plot(x, y, "x" if row[node] else "o", color=LIGHT if row[node] else "black", markersize=10)
    panel.set_xticks(range(len(nodes)), nodes)
    panel.set_yticks(range(len(obstacles)), list(obstacles))
    panel.set(xlim=(-0.5, len(nodes) - 0.5), ylim=(len(obstacles) - 0.5, -0.5))
    return figure


def for_report(record: StageResult) -> str:
    """Return a record's figure as HTML, or nothing if its kind has none."""
    by_kind: dict[type[StageResult], Callable[[Any], Chart]] = {
        Evaluation: evaluation,
        Quantization: sizes,
        LoadTest: plots_results.load_test,
        Tuning: plots_results.trade_offs,
    }
    return by_kind[type(record)](record).as_html() if type(record) in by_kind else ""
