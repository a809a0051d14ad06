"""The upload stage: store an evaluated model in S3, under its own name if it passed and under rejected/ if not."""

from shrinklab.config.job import VerdictConfig
from shrinklab.errors import LabError
from shrinklab.records import now
from shrinklab.records.evaluation import Evaluation
from shrinklab.records.model import Checkpoint
from shrinklab.records.storage import Manifest, Upload
from shrinklab.storage import folders
from shrinklab.storage.connection import Connection, join
from shrinklab.storage.workspace import Workspace

EVALUATE_AGAIN = "Run notebook 04_evaluate, or `shrinklab evaluate`, again."


def require_judged_with(config: VerdictConfig, evaluation: Evaluation) -> None:
    """Refuse a verdict that was reached under other limits than those that are set now."""
    used, wanted = evaluation.verdict.limits, dict(config.over(evaluation.verdict.limits))
    for key, limit in used:
        if wanted[key] != limit:
            raise LabError(
                f"{evaluation.output_path} was judged with {key} {limit}, not {wanted[key]}. {EVALUATE_AGAIN}"
            )


def upload(checkpoint: Checkpoint, evaluation: Evaluation, s3: Connection, prefix: str, workspace: Workspace) -> Upload:
    """Store the checkpoint below `prefix`. The evaluation must be of exactly its files."""
    name, verdict = checkpoint.output_path, evaluation.verdict
    if evaluation.files != checkpoint.files:
        raise LabError(f"The files of {name} have changed since its verdict. {EVALUATE_AGAIN}")
    folder = join(prefix, "" if verdict.passed else "rejected", name)
    about = Manifest(kind="model", base=checkpoint.base, plan=checkpoint.plan, verdict=verdict)
    with workspace.step(f"Uploading {name}") as progress:
        transfer = folders.put(s3, checkpoint.path, checkpoint.files, folder, about)
    return Upload(
        output_path=name,
        created_at=now(),
        **dict(transfer),
        store=s3.description,
        folder=folder,
        seconds=progress.seconds,
        verdict=verdict,
        files=checkpoint.files,
    )
