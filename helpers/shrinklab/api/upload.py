"""`shrinklab.upload`."""

from typing import Any

from shrinklab.api.checkpoints import matching_checkpoint
from shrinklab.api.common import begin, report_progress
from shrinklab.config.settings import Settings
from shrinklab.records.evaluation import Evaluation
from shrinklab.records.storage import Upload
from shrinklab.storage import minio
from shrinklab.storage import upload as stage


def upload(settings: Settings | None = None, /, **keywords: Any) -> Upload:
    """Store the evaluated model in S3: as `output_path` if it passed, and under rejected/ if it did not.

    The result's `require_pass()` raises in the second case.
    """
    settings, workspace = begin(settings, keywords)
    with workspace.lock(settings.output_path):
        checkpoint = matching_checkpoint(settings, workspace)
        evaluation = workspace.require(settings.output_path, Evaluation)
        stage.require_judged_with(settings.verdict, evaluation)
        with minio.connect(workspace) as s3:
            record = workspace.save(stage.upload(checkpoint, evaluation, s3, settings.storage.s3_prefix, workspace))
    report_progress(settings, record.stage, record.verdict)
    return record
