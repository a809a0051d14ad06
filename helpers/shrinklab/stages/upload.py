"""Store an evaluated model in S3: at `output_path` if it passed, and under `rejected/` if not."""

from shrinklab.core.errors import LabError
from shrinklab.core.progress import step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace
from shrinklab.quantization.made import open_made
from shrinklab.storage import folders, minio
from shrinklab.storage.connection import join
from shrinklab.storage.whereabouts import announce


def upload(settings: Settings) -> Record:
    workspace, name = Workspace(settings.workspace), settings.output_path
    with workspace.lock(name):
        made, evaluation = open_made(settings, workspace), workspace.require(name, "evaluate")
        again = "Run notebook 04_evaluate, or `shrinklab evaluate`, again."
        if evaluation["files"] != made.files:
            raise LabError(f"The files of {name} have changed since its verdict. {again}")
        verdict = evaluation["verdict"]
        for key, limit in verdict["limits"].items():
            if getattr(settings, key) not in (None, limit):
                raise LabError(f"{name} was judged with {key} {limit}, not {getattr(settings, key)}. {again}")
        folder = join(settings.s3_prefix, "" if verdict["passed"] else "rejected", name)
        about = {"kind": "model", "plan": evaluation["plan"], "verdict": verdict}
        with minio.connect(workspace) as s3, step(f"Uploading {name}", workspace) as progress:
            stored = folders.put(s3, made.folder, made.files, folder, about)
        record = {
            "output_path": name,
            **stored,
            "store": "the workspace's MinIO" if s3.local else s3.endpoint or "AWS S3",
            "folder": folder,
            "seconds": progress.seconds,
            "verdict": verdict,
            "files": made.files,
        }
        announce(settings, "upload", verdict)
        return workspace.save(name, "upload", record)
