"""One HTML page for a model: whatever its stages have recorded."""

from collections.abc import Callable
from html import escape
from pathlib import Path

from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, write_text
from shrinklab.reporting import tables

STAGES = ("evaluate", "quantize", "upload", "load-test", "tune")
STYLE = (
    "body{font:15px/1.45 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#222}"
    "table{border-collapse:collapse;margin-bottom:1.5rem}td,th{padding:.3rem .8rem .3rem 0;vertical-align:top;"
    "border-bottom:1px solid #ddd;white-space:pre-wrap}img{max-width:100%}p{margin-bottom:.3rem}"
)


def records(settings: Settings) -> dict[str, Record]:
    """The model's records, less those that are about files it no longer has."""
    found = {stage: Workspace(settings.workspace).find(settings.output_path, stage) for stage in STAGES}
    files = (found["quantize"] or {}).get("files")
    return {stage: record for stage, record in found.items() if record and record.get("files", files) == files}


def html(settings: Settings, figure: Callable[[str, Record], str] = lambda stage, record: "") -> str:
    title, parts = escape(settings.output_path), []
    for stage, record in records(settings).items():
        first, *rest = (table._repr_html_() for table in tables.of_stage(stage, record))
        parts += [first, figure(stage, record), *rest]
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
        f"<h1>{title}</h1>{''.join(parts)}</html>"
    )


def write(settings: Settings, figure: Callable[[str, Record], str]) -> Path:
    return write_text(settings.workspace / "reports" / f"{settings.output_path}.html", html(settings, figure))
