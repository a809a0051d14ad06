"""`shrinklab.upload`."""

from typing import Any

from shrinklab.api import verdicts
from shrinklab.api.checkpoints import matching_checkpoint
from shrinklab.api.common import begin, report_progress
from shrinklab.config.settings import Settings
from shrinklab.records.storage import Upload
from shrinklab.storage import minio
from shrinklab.storage import upload as stage


def upload(settings: Settings | None = None, /, **keywords: Any) -> Upload:
    """Store the model in S3: as `output_path` if its latest verdict is a pass, else under rejected/.

    The result's `require_pass()` raises in the second case.
    """
    settings, workspace = begin(settings, keywords)
    name, prefix = settings.output_path, settings.storage.s3_prefix
    with workspace.lock(name):
        checkpoint = matching_checkpoint(settings, workspace)
        with minio.connect(workspace) as s3:
            judgement = verdicts.standing(settings, checkpoint.files, workspace, s3)
            record = stage.upload(checkpoint, judgement, s3, prefix, settings.overwrite, workspace)
        earlier = workspace.find(name, Upload)
        record = workspace.save(record.replace(prefixes=sorted({prefix, *(earlier.prefixes if earlier else ())})))
        verdicts.refresh_report(name, workspace)
    report_progress(settings, record.stage, record.verdict)
    return record
