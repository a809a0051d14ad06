"""A run of the Kubeflow pipeline."""

from pathlib import Path

from shrinklab.records import Record


class PipelineRun(Record):
    """A finished run. One on the cluster has `run_id` and `version`, and a local one has `seconds` and `log`."""

    state: str
    run_id: str | None = None
    version: str | None = None
    seconds: float | None = None
    log: Path | None = None
