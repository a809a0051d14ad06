"""Records as tables, which read the same in a notebook, a terminal and the report."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Any

from shrinklab.core.workspace import Record


@dataclass(repr=False)
class Table:
    title: str
    rows: list[Record]

    def _cells(self) -> list[list[str]]:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        return [columns, *([_text(row.get(name)) for name in columns] for row in self.rows)]

    def __repr__(self) -> str:
        cells = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in self._cells()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
        return "\n".join([self.title, *(f"  {line}".rstrip() for line in lines if line.strip())])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return (
                "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"
            )

        head, *body = self._cells()
        # The classes stop Jupyter from reading text between dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p><table>'
            f"<thead>{line('th', head) if any(head) else ''}</thead>"
            f"<tbody>{''.join(line('td', row) for row in body)}</tbody></table></div>"
        )


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    if isinstance(value, list):
        return "; ".join(map(_text, value))
    return "" if value is None else str(value)


def facts(title: str, values: Record) -> Table:
    return Table(title, [{"": name, "value": value} for name, value in values.items() if value not in (None, "")])


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.2f} MB"


def checks(record: Record) -> Table:
    def result(line: Record) -> str:
        return "pass" if line["passed"] else "FAIL" if line["blocking"] else "FAIL, but the job can run"

    rows = [{"check": line["check"], "result": result(line), "detail": line["detail"]} for line in record["lines"]]
    return Table(f"This machine, on the {record['profile']} profile", rows)


def model(record: Record) -> Table:
    values = {name: record[name] for name in ("architecture", "revision", "dtype", "path")}
    predicted = {f"predicted as {scheme}": megabytes(size) for scheme, size in record["predicted_bytes"].items()}
    sizes = {"parameters": f"{record['parameters']:,}", "size": megabytes(record["bytes"]), **predicted}
    return facts(record["model_id"], values | sizes)


def quantized(record: Record) -> Table:
    sizes = {
        "base size": megabytes(record["base_bytes"]),
        "size": f"{megabytes(record['bytes'])}, {record['bytes'] / record['base_bytes']:.0%} of the base",
        "calibration tokens": record["calibration"].get("tokens"),
        "seconds": record["seconds"],
        "folder": record["path"],
    }
    return facts(f"Quantized: {record['output_path']}", record["plan"] | sizes)


def verdict(record: Record) -> Table:
    rows = [
        {"measure": c["measure"], "value": c["value"], "limit": f"{c['setting']} {c['limit']:g}", "result": _word(c)}
        for c in record["verdict"]["checks"]
    ]
    return Table(f"Verdict on {record['output_path']}: {_word(record['verdict'])}", rows)


def _word(judged: Record) -> str:
    return "pass" if judged["passed"] else "FAIL"


def scores(record: Record) -> Table:
    rows = [
        {
            **{name: row[name] for name in ("task", "metric", "questions", "base", "quantized")},
            "change, 95% interval": row["interval"] and "{:+.3f} to {:+.3f}".format(*row["interval"]),
            "finding": row["finding"],
        }
        for row in record["scores"]
    ]
    return Table(f"Tasks, by lm-eval on {record['engine']} ({record['bos']})" if rows else "No task was run", rows)


def answers(record: Record) -> Table:
    return Table("The start of each model's answer", record["answers"])


def uploaded(record: Record) -> Table:
    sent = megabytes(record["bytes_sent"]) if record["bytes_sent"] else "nothing, since every file was there already"
    sizes = {"size": megabytes(record["bytes"]), "sent by the last upload": sent}
    return facts(f"Stored: {record['output_path']}", {"address": record["url"], "store": record["store"], **sizes})


def comparison(records: Iterable[Record]) -> Table:
    """Evaluated models, side by side."""
    return Table("Comparison", [evaluation_row(record) for record in records])


def evaluation_row(record: Record) -> Record:
    return {
        "model": record["output_path"],
        "method": record["plan"]["method"],
        "size": megabytes(record["bytes"]),
        "kl": record["closeness"]["kl"],
        "top-1 agreement": record["closeness"]["top1_agreement"],
        **{f"{row['task']} {row['metric']}": row["quantized"] for row in record["scores"][:1]},
        "verdict": _word(record["verdict"]),
    }


def load_test(record: Record) -> Table:
    shown = (
        "model",
        "load",
        "requests",
        "errors",
        "ttft_p50_ms",
        "tpot_p50_ms",
        "latency_p95_ms",
        "output_tokens_per_s",
    )
    extra = ("goodput_per_s", "cost_per_million_tokens", "generator_lag_p95_ms")
    return Table(
        f"Under load, on {record['engine']}", [{k: level[k] for k in shown + extra} for level in record["levels"]]
    )


def trials(record: Record) -> Table:
    rows = [
        {"trial": t["name"], "state": t["state"], **t["parameters"], **t["metrics"], "error": t["error"]}
        for t in record["trials"]
    ]
    return Table(f"Trials, by {record['runner']}", rows)


BY_STAGE = {
    "check": [checks],
    "download": [model],
    "quantize": [quantized],
    "evaluate": [verdict, scores, answers],
    "upload": [uploaded],
    "load-test": [load_test, lambda record: facts("Formulas", record["formulas"])],
    "tune": [
        trials,
        lambda record: facts("Winner", record["winner"] | {key: record[key] for key in ("finding", "settings_file")}),
    ],
}


def of_stage(stage: str, record: Record) -> list[Table]:
    return [make(record) for make in BY_STAGE[stage]]  # type: ignore[operator]
