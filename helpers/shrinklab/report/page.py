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
from shrinklab.storage.atomic import write_text
from shrinklab.storage.workspace import Workspace

KINDS: tuple[type[StageResult], ...] = (Evaluation, Quantization, Upload, LoadTest, Tuning)  # in the page's order
STYLE = (
    "body{font:15px/1.45 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#222}"
    "table{border-collapse:collapse;margin-bottom:1.5rem}td,th{padding:.3rem .8rem .3rem 0;vertical-align:top;"
    "border-bottom:1px solid #ddd;white-space:pre-wrap}img{max-width:100%}p{margin-bottom:.3rem}"
)


def current_records(name: str, workspace: Workspace) -> dict[str, StageResult]:
    """Read a model's records by stage, leaving out those that are about files it no longer has."""
    found = {kind.stage: record for kind in KINDS if (record := workspace.find(name, kind))}
    files = getattr(found.get(Quantization.stage), "files", None)
    return {stage: record for stage, record in found.items() if getattr(record, "files", files) == files}


def html(name: str, workspace: Workspace, figure: Callable[[StageResult], str] = lambda record: "") -> str:
    """Return the page. `figure` gives a record's picture as HTML; a pod has no matplotlib, and draws none."""
    title, parts = escape(name), []
    for record in current_records(name, workspace).values():
        first, *rest = (table.as_html() for table in tables.of_record(record))
        parts += [first, figure(record), *rest]
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
        f"<h1>{title}</h1>{''.join(parts)}</html>"
    )


def write(name: str, workspace: Workspace, figure: Callable[[StageResult], str]) -> Path:
    return write_text(workspace.folder("reports") / f"{name}.html", html(name, workspace, figure))
