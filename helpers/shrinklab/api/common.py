"""What the API's functions share."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shrinklab.api.names import named
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.records.evaluation import Verdict
from shrinklab.storage import attendee_progress
from shrinklab.storage.connection import Connection
from shrinklab.storage.workspace import MARKER, Workspace

LOCATIONS = ("model_id", "prefetched", "data_dir", "calibration_data", "heldout_data", "recipe")


def begin(settings: Settings | None, keywords: Mapping[str, Any]) -> tuple[Settings, Workspace]:
    """Return a call's settings and their workspace. Keywords override `settings`, or else the SHRINKLAB_* variables."""
    if settings is None:
        from shrinklab.config import sources

        settings = sources.load(keywords)
    elif not isinstance(settings, Settings):
        raise LabError(f"Give settings as keywords, such as model_id={settings!r}, or as one Settings object.")
    elif keywords:
        settings = settings.replace(**keywords)
    return named(settings), Workspace(settings.workspace)


def report_progress(settings: Settings, stage: str, verdict: Verdict | None = None) -> None:
    """Tell the instructor, through the bucket, that a stage has finished. Without a bucket this does nothing."""
    if any((parent / MARKER).exists() for parent in settings.workspace.parents):
        return  # a lesson's scratch work, inside the real workspace
    with suppress(LabError):
        if s3 := Connection.from_variables():
            with s3.explained():
                attendee_progress.write(s3, settings.storage.s3_prefix, stage, verdict)


def on_this_machine(settings: Settings) -> dict[str, str]:
    """Return the settings that name a file or folder here, which no pod and no other workbench can read."""
    values = {name: value for name, value in settings.values().items() if name in LOCATIONS}
    return {name: value for name, value in values.items() if value and Path(value).expanduser().exists()}


def require_readable_by_pods(settings: Settings) -> None:
    for name, value in on_this_machine(settings).items():
        raise LabError(f"Pods cannot read {value}. Put it in the bucket, and set {name} to its s3:// address.")
