"""Records as tables, which read the same in a notebook, a terminal and the report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from shrinklab.records import Record
from shrinklab.records.check import Check, Readiness
from shrinklab.records.evaluation import Evaluation
from shrinklab.records.loadtest import LoadTest
from shrinklab.records.model import Quantization, SourceModel
from shrinklab.records.storage import Upload
from shrinklab.records.tuning import Tuning


@dataclass(repr=False)
class Table:
    title: str
    rows: Sequence[Mapping[str, Any]]
    note: str = ""  # shown below the rows

    def _cells(self) -> list[list[str]]:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        return [columns, *([_text(row.get(name)) for name in columns] for row in self.rows)]

    def __repr__(self) -> str:
        cells = [list(map(_printable, row)) for row in self._cells()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells]
        lines.append(_printable(self.note))
        return "\n".join([self.title, *(f"  {line}".rstrip() for line in lines if line.strip())])

    def _repr_html_(self) -> str:
        return self.as_html()

    def as_html(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return (
                "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"
            )

        head, *body = self._cells()
        note = f"<p>{escape(self.note)}</p>" if self.note else ""
        # The classes stop Jupyter from reading text between dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p><table>'
            f"<thead>{line('th', head) if any(head) else ''}</thead>"
            f"<tbody>{''.join(line('td', row) for row in body)}</tbody></table>{note}</div>"
        )


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    if isinstance(value, list):
        return "; ".join(map(_text, value))
    return "" if value is None else str(value)


def facts(title: str, values: Mapping[str, Any] | Record) -> Table:
    """Make a table of names and values, leaving out those that are blank."""
    shown = {name: value for name, value in dict(values).items() if value not in (None, "", [])}
    return Table(title, [{"": name, "value": value} for name, value in shown.items()])


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.2f} MB"


def checks(record: Readiness) -> Table:
    def result(line: Check) -> str:
        return "pass" if line.passed else "FAIL" if line.blocking else "FAIL, but the job can run"

    rows = [{"check": line.check, "result": result(line), "detail": line.detail} for line in record.lines]
    return Table(f"This machine, on the {record.profile} profile", rows)


def model(record: SourceModel) -> Table:
    values = {
        "architecture": record.architecture,
        "revision": record.revision,
        "dtype": record.dtype,
        "path": record.path,
        "parameters": f"{record.parameters:,}",
        "size": megabytes(record.bytes),
        **{f"predicted as {scheme}": megabytes(size) for scheme, size in record.predicted_bytes.items()},
    }
    return facts(record.model_id, values)


def quantized(record: Quantization) -> Table:
    sizes = {
        "base size": megabytes(record.base_bytes),
        "size": f"{megabytes(record.bytes)}, {record.bytes / record.base_bytes:.0%} of the base",
        "calibration tokens": record.calibration and record.calibration.tokens,
        "seconds": record.seconds,
        "folder": record.path,
    }
    return facts(f"Quantized: {record.output_path}", record.plan.model_dump(exclude={"calibrated"}) | sizes)


def verdict(record: Evaluation) -> Table:
    rows = [
        {
            "measure": check.measure,
            "value": check.value,
            "limit": f"{check.setting or 'at least'} {check.limit:g}",
            "result": check.outcome if check.passed else check.outcome.upper(),
        }
        for check in record.verdict.checks
    ]
    note = " ".join(filter(None, [_heldout_text(record), *(check.note for check in record.verdict.checks)]))
    return Table(f"Verdict on {record.output_path}: {record.verdict.label}", rows, note=note)


def _heldout_text(record: Evaluation) -> str:
    if not (data := record.data):
        return ""
    text = f"Held-out text: {len(record.closeness.kl_by_row)} rows of {data.heldout_data}"
    if data.rows_left_out:
        return f"{text}, without {data.rows_left_out} that the calibration text also has."
    if record.plan.needs_text and not data.checked_against:
        return f"{text}. The calibration text is not to be had here, so the two were not compared."
    return f"{text}."


def scores(record: Evaluation) -> Table:
    rows = [
        {
            "task": score.task,
            "metric": score.metric,
            "questions": score.questions,
            "base": score.base,
            "quantized": score.quantized,
            "change, 95% interval": score.interval and "{:+.3f} to {:+.3f}".format(*score.interval),
            "finding": score.finding,
        }
        for score in record.scores
    ]
    if len(set(record.task_engines.values())) > 1:
        rows = [row | {"engine": record.task_engines[str(row["task"])]} for row in rows]
    title = f"Tasks, by lm-eval on {record.engine} ({record.bos})" if rows else "No task was run"
    return Table(title, rows, note=record.engine_fallback)


def answers(record: Evaluation) -> Table:
    return Table("The start of each model's answer", [dict(answer) for answer in record.answers])


def uploaded(record: Upload) -> Table:
    sent = megabytes(record.bytes_sent) if record.bytes_sent else "nothing, since every file was there already"
    sizes = {"size": megabytes(record.bytes), "sent by the last upload": sent, "withdrawn": record.withdrawn or None}
    return facts(f"Stored: {record.output_path}", {"address": record.url, "store": record.store, **sizes})


def evaluation_row(record: Evaluation) -> dict[str, Any]:
    """Sum up an evaluation as one row of a table that compares models."""
    return {
        "model": record.output_path,
        "method": record.plan.method,
        "size": megabytes(record.bytes),
        "kl": record.closeness.kl,
        "top-1 agreement": record.closeness.top1_agreement,
        **{f"{score.task} {score.metric}": score.quantized for score in record.scores[:1]},
        "verdict": record.verdict.label,
    }


def load_test(record: LoadTest) -> Table:
    rows = [
        {
            "model": level.model,
            "load": level.load,
            "requests": level.requests,
            "errors": level.errors,
            "ttft_p50_ms": level.ttft_p50_ms,
            "tpot_p50_ms": level.tpot_p50_ms,
            "latency_p50_ms": level.latency_p50_ms,
            "latency_p95_ms": level.latency_p95_ms,
            "latency_max_ms": level.latency_max_ms,
            "output_tokens_per_s": level.output_tokens_per_s,
            "goodput_per_s": level.goodput_per_s,
            "cost_per_million_tokens": level.cost_per_million_tokens,
            "generator_lag_max_ms": level.generator_lag_max_ms,
        }
        for level in record.levels
    ]
    notes = [f"{level.model}, {level.load}: {level.failures}." for level in record.levels if level.errors]
    notes += [f"The first error: {level.first_error}." for level in record.levels if level.errors][:1]
    if any(level.latency_p95_ms is None for level in record.levels):
        notes.append("A blank percentile had too few answers: p95 takes 20. Raise load_seconds for more.")
    return Table(f"Under load, on {record.engine}", rows, note=" ".join(notes))


def formulas(record: LoadTest) -> Table:
    return facts("Formulas", record.formulas)


def trials(record: Tuning) -> Table:
    rows = [{"trial": t.name, "state": t.state, **t.parameters, **t.metrics, "error": t.error} for t in record.trials]
    return Table(f"Trials, by {record.runner}", rows)


def winner(record: Tuning) -> Table:
    return facts("Winner", {**record.winner, "finding": record.finding, "settings_file": record.settings_file})


BY_KIND: dict[type[Record], list[Callable[[Any], Table]]] = {
    Readiness: [checks],
    SourceModel: [model],
    Quantization: [quantized],
    Evaluation: [verdict, scores, answers],
    Upload: [uploaded],
    LoadTest: [load_test, formulas],
    Tuning: [trials, winner],
}


def of_record(record: Record) -> list[Table]:
    """Return the tables that show a stage's result, the main one first."""
    return [make(record) for make in BY_KIND[type(record)]]
