"""One HTML page for a model, with whatever its stages have recorded."""

from collections.abc import Callable
from html import escape
from pathlib import Path

from shrinklab.records import StageResult
from shrinklab.records.evaluation import Evaluation
from shrinklab.records.loadtest import LoadTest
from shrinklab.records.model import Quantization
from shrinklab.records.storage import Upload
from shrinklab.records.tuning import Tuning
from shrinklab.report import tables
from shrinklab.runtime import digests
from shrinklab.storage import verdicts
from shrinklab.storage.atomic import write_text
from shrinklab.storage.workspace import Workspace

KINDS: tuple[type[StageResult], ...] = (Evaluation, Quantization, Upload, LoadTest, Tuning)  # in the page's order
STYLE = (
    "body{font:15px/1.45 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#222}"
    "table{border-collapse:collapse;margin-bottom:1.5rem}td,th{padding:.3rem .8rem .3rem 0;vertical-align:top;"
    "border-bottom:1px solid #ddd;white-space:pre-wrap}img{max-width:100%}p{margin-bottom:.3rem}"
)


def current_records(name: str, workspace: Workspace) -> dict[str, StageResult]:
    """Read a model's records by stage, leaving out those that are about other files, or an earlier verdict."""
    found = {kind.stage: record for kind in KINDS if (record := workspace.find(name, kind))}
    files = digests.of_folder(workspace.model(name)) or getattr(found.get(Quantization.stage), "files", None)
    current = {stage: record for stage, record in found.items() if getattr(record, "files", files) == files}
    judgement, evaluation = verdicts.latest(name, files or {}, workspace), current.get(Evaluation.stage)
    if judgement and isinstance(evaluation, Evaluation) and evaluation.verdict != judgement.verdict:
        del current[Evaluation.stage]  # an upload found a later verdict from another workspace
    return current


def html(name: str, workspace: Workspace, figure: Callable[[StageResult], str] = lambda record: "") -> str:
    """Return the page. `figure` gives a record's picture as HTML; a pod has no matplotlib, and draws none."""
    title, records = escape(name), current_records(name, workspace)
    parts = [] if Evaluation.stage in records else [f"<p>{escape(_without_evaluation(records))}</p>"]
    for record in records.values():
        first, *rest = (table.as_html() for table in tables.of_record(record))
        parts += [first, figure(record), *rest]
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
        f"<h1>{title}</h1>{''.join(parts)}</html>"
    )


def _without_evaluation(records: dict[str, StageResult]) -> str:
    if isinstance(upload := records.get(Upload.stage), Upload):
        return f"Verdict, from another workspace: {upload.verdict.label}. {upload.verdict.reasons}"
    return "These files have no verdict."


def path(name: str, workspace: Workspace) -> Path:
    return workspace.root / "reports" / f"{name}.html"


def write(name: str, workspace: Workspace, figure: Callable[[StageResult], str]) -> Path:
    return write_text(path(name, workspace), html(name, workspace, figure))
