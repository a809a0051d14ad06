"""The latest verdict on a model's exact files, wherever it is stored."""

from datetime import UTC, datetime

from shrinklab.records import Digests
from shrinklab.records.evaluation import Evaluation
from shrinklab.records.storage import Judgement, Upload
from shrinklab.storage import folders, stored_models
from shrinklab.storage.connection import Connection
from shrinklab.storage.workspace import Workspace

UNDATED = datetime.min.replace(tzinfo=UTC)


def latest(
    name: str, files: Digests, workspace: Workspace, s3: Connection | None = None, prefix: str = ""
) -> Judgement | None:
    """Return the latest verdict on exactly these files, from the workspace's records and the bucket's manifests.

    Among verdicts with no date, the workspace's counts, and then the one that was stored last.
    """
    found = []
    if (evaluation := workspace.find(name, Evaluation)) and evaluation.files == files:
        found.append(Judgement(verdict=evaluation.verdict, judged_at=evaluation.created_at))
    if (upload := workspace.find(name, Upload)) and upload.files == files:
        found.append(Judgement(verdict=upload.verdict, judged_at=upload.judged_at))
    if s3:
        stored = [
            (listed["LastModified"], Judgement(verdict=manifest.verdict, judged_at=manifest.judged_at))
            for folder in stored_models.folders_of(prefix, name)
            if (listed := s3.objects(folder).get(folders.MANIFEST)) and (manifest := folders.read_manifest(s3, folder))
            if manifest.verdict and manifest.digests == files
        ]
        found += [judgement for _, judgement in sorted(stored, key=lambda pair: pair[0], reverse=True)]
    return max(found, key=lambda judgement: judgement.judged_at or UNDATED, default=None)
