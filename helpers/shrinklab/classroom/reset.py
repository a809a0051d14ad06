"""Put labs back as they were before the class. Without `really`, only say what that would take."""

import json
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime

from shrinklab.classroom import leftovers, roster
from shrinklab.classroom.labs import Labs, open_labs
from shrinklab.cluster import api
from shrinklab.core import kit
from shrinklab.core.errors import LabError, first_line
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, writing

CONFIRM_SECONDS = 10.0
IN_WORKBENCH = 'cd "$HOME/shrinklab" && exec .venv/bin/shrinklab reset --files-only --json "$@"'


def reset(
    settings: Settings, attendees: list[roster.Attendee] | None, really: bool, files_only: bool = False
) -> Record:
    """Each row has `items`, which were or would be removed, `notes` and `problems`."""
    workspace = Workspace(settings.workspace)
    with ExitStack() as stack:
        if attendees is None and really:
            for lock in workspace.folder("locks").iterdir():  # a run in progress stops the reset before it starts
                if lock.name != ".minio":
                    stack.enter_context(workspace.lock(lock.name))
        you = Labs([roster.Attendee("you", "", "", "")], None, None)
        labs = you if files_only else stack.enter_context(open_labs(settings, attendees))

        def begin(_: roster.Attendee, row: Record) -> None:
            row.update(items=[], notes=[])

        def files(attendee: roster.Attendee, row: Record) -> None:
            if attendees is None:
                _workspace(workspace, row, really)
                _notebooks(workspace, row, really)
            elif attendee.namespace:
                _workbenches(labs.project(attendee), row, really)

        def bucket(attendee: roster.Attendee, row: Record) -> None:
            with labs.bucket(attendee) as (s3, found):
                if really:
                    for upload in found.uploads:
                        s3.abort(upload)
                    s3.delete(found.objects)
                    s3.delete(found.manifests)
            row["items"] += [f"s3://{s3.bucket}/{key}" for key in found.objects + found.manifests]
            row["items"] += [f"the unfinished upload of s3://{s3.bucket}/{upload['Key']}" for upload in found.uploads]

        def project(attendee: roster.Attendee, row: Record) -> None:
            if attendee.namespace:
                _project(labs.project(attendee), row, really)

        parts = [begin, files] if files_only else [begin, project, bucket, files]
        return {"removed": really, "attendees": roster.for_each(labs.attendees, *parts)}


def _project(cluster: api.Cluster, row: Record, really: bool) -> None:
    found = leftovers.in_project(cluster, cluster.find("pods"), leftovers.RUNNING_KINDS + leftovers.HELPER_KINDS)
    row["items"] += [f"{kind}/{name}" for kind, name in found if not really or cluster.delete(kind, name)]
    deadline = time.monotonic() + CONFIRM_SECONDS
    volumes = [name for kind, name in found if really and kind == "persistentvolumeclaims"]
    while volumes := [name for name in volumes if cluster.get("persistentvolumeclaims", name)]:
        if time.monotonic() > deadline:
            raise LabError(
                f"The volume {volumes[0]} is still Terminating. A pod that the kit did not make may refer to it."
            )
        time.sleep(0.5)


def _workspace(workspace: Workspace, row: Record, really: bool) -> None:
    for path in leftovers.in_workspace(workspace):
        if really:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            with suppress(OSError):
                path.parent.rmdir()  # only if nothing of the attendee's is in it
        row["items"].append(str(path))


def _notebooks(workspace: Workspace, row: Record, really: bool) -> None:
    """The clean state is git's last commit."""
    if not (kit.ROOT / ".git").exists():
        return

    def git(*words: str) -> bytes:
        return subprocess.run(["git", "-C", str(kit.ROOT), *words], capture_output=True, check=True).stdout

    backups = workspace.root / "backups" / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
    for name in git("ls-tree", "--name-only", "HEAD", "notebooks/").decode().splitlines():
        path, clean = kit.ROOT / name, git("show", f"HEAD:{name}")
        if path.exists() and path.read_bytes() == clean:
            continue
        if really and path.exists():
            backups.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, backups)
        if really:
            with writing(path) as partial:
                partial.write_bytes(clean)
        row["items"].append(f"the changes to {name}, which are kept in {backups.parent}")


def _workbenches(cluster: api.Cluster, row: Record, really: bool) -> None:
    """An attendee's files are inside their workbench, so the kit's copy there is asked to reset them."""
    running = [pod for pod in cluster.find("pods", "notebook-name") if pod["status"].get("phase") == "Running"]
    tool = shutil.which("oc") or shutil.which("kubectl")
    if not running:
        row["notes"].append("No workbench is running, so its workspace and notebooks are as they were.")
    elif not tool:
        raise LabError("Resetting a workbench's files needs oc or kubectl on PATH.")
    for pod in running:
        place = ["-n", cluster.namespace, pod["metadata"]["name"], "-c", pod["metadata"]["labels"]["notebook-name"]]
        command = [str(tool), "exec", *place, "--", "sh", "-c", IN_WORKBENCH, "sh", *(["--yes"] if really else [])]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        if result.returncode:
            raise LabError(f"In the workbench {pod['metadata']['name']}: {first_line(Exception(result.stderr))}")
        row["items"] += json.loads(result.stdout)["attendees"][0]["items"]
