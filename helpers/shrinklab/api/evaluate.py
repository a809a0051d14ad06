"""`shrinklab.evaluate`."""

from datetime import UTC, datetime
from typing import Any

from shrinklab.api import evaluation_inputs, verdicts
from shrinklab.api.checkpoints import matching_checkpoint
from shrinklab.api.common import begin, report_progress
from shrinklab.api.download import download
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.evaluation import stage
from shrinklab.records.evaluation import Evaluation
from shrinklab.records.model import Checkpoint
from shrinklab.records.storage import Judgement, Upload
from shrinklab.runtime.progress import say
from shrinklab.storage import minio, upload
from shrinklab.storage.connection import Connection
from shrinklab.storage.workspace import Workspace


def evaluate(settings: Settings | None = None, /, **keywords: Any) -> Evaluation:
    """Compare the quantized model with its base, on held-out text and lm-eval tasks, and give a verdict.

    A failing verdict is returned, so that it can be inspected. The result's `require_pass()` raises on one.
    A published copy of these files is withdrawn by anything but a pass, and published again by a pass.
    """
    settings, workspace = begin(settings, keywords)
    with workspace.lock(settings.output_path):
        checkpoint, source = matching_checkpoint(settings, workspace), download(settings)
        stage.require_made_from(checkpoint, source)
        with workspace.step("Reading the held-out text and the tasks"):
            heldout, loaded = evaluation_inputs.for_checkpoint(checkpoint, settings, workspace)
        made_with = verdicts.made_with(settings.evaluation)
        record = stage.evaluate(source, checkpoint, heldout, loaded, settings.verdict, workspace)
        # The time is exact, since it decides which of two workspaces' verdicts is the latest.
        record = record.replace(created_at=datetime.now(UTC), verdict=record.verdict.replace(made_with=made_with))
        workspace.save(record)
        _tell_the_bucket(settings, checkpoint, record, workspace)
        verdicts.refresh_report(settings.output_path, workspace)
    report_progress(settings, record.stage, record.verdict)
    return record


def _tell_the_bucket(settings: Settings, checkpoint: Checkpoint, record: Evaluation, workspace: Workspace) -> None:
    """Withdraw the published copies of these files, or publish them again, as the new verdict says."""
    judgement = Judgement(verdict=record.verdict, judged_at=record.created_at)
    last = workspace.find(record.output_path, Upload)
    if record.verdict.passed and (not last or last.verdict.passed) and not Connection.from_variables():
        return  # nothing stands withdrawn, so the workspace's MinIO need not start
    prefixes = sorted({settings.storage.s3_prefix, *(last.prefixes if last else ())})
    try:
        with minio.connect_if_used(workspace) as s3:
            if s3 is None:
                return
            withdrawn = [url for prefix in prefixes for url in upload.follow(checkpoint, judgement, s3, prefix)]
    except LabError as error:
        return say(f"The bucket does not have this verdict yet. {error} Then `shrinklab upload` gives it the verdict.")
    if last and last.files == record.files:
        workspace.save(last.replace(**dict(judgement), withdrawn=withdrawn))
    for url in withdrawn:
        say(f"{url} is withdrawn, and its weights are kept. `shrinklab serve --remove` stops a running deployment.")
