"""Put labs back as they were before the class. Without `really`, only say what that would take."""

import json
import shutil
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from shrinklab.classroom import leftovers, roster, workspace_files
from shrinklab.classroom.labs import Labs, open_labs
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError, first_line
from shrinklab.openshift import kube
from shrinklab.runtime import kit
from shrinklab.storage import ownership
from shrinklab.storage.atomic import recover, writing
from shrinklab.storage.workspace import Workspace

CONFIRM_SECONDS = 10.0
IN_WORKBENCH = 'cd "$HOME/shrinklab" && exec .venv/bin/shrinklab reset --files-only --json "$@"'


@dataclass
class LabReset(roster.LabRow):
    items: list[str] = field(default_factory=list)  # what was removed, or would be
    left: list[str] = field(default_factory=list)  # what stays, each with the reason
    notes: list[str] = field(default_factory=list)


def reset(
    settings: Settings, attendees: list[roster.Attendee] | None, really: bool, files_only: bool = False
) -> list[LabReset]:
    """Remove what the kit made in each attendee's project, bucket and workbench, or with no roster in the caller's."""
    workspace = Workspace(settings.workspace)
    with ExitStack() as stack:
        if attendees is None and really:
            for lock in workspace.folder("locks").iterdir():  # a run in progress stops the reset before it starts
                if lock.name != ".minio":
                    stack.enter_context(workspace.lock(lock.name))
        you = Labs([roster.Attendee("you", "", "", "")], None, None)
        labs = you if files_only else stack.enter_context(open_labs(settings, attendees))

        def files(attendee: roster.Attendee, row: LabReset) -> None:
            if attendees is None:
                _workspace(workspace, row, really)
                _notebooks(workspace, row, really)
            elif attendee.namespace:
                _workbenches(labs.project(attendee), row, really)

        def bucket(attendee: roster.Attendee, row: LabReset) -> None:
            with labs.bucket(attendee) as (s3, found):
                row.left += leftovers.left_in_bucket(s3, attendee.prefix, found)
                if really:
                    for upload in found.uploads:
                        s3.abort(upload)
                    s3.delete(found.objects)
                    s3.delete(found.manifests)
            row.items += [f"s3://{s3.bucket}/{key}" for key in found.objects + found.manifests]
            row.items += [f"the unfinished upload of s3://{s3.bucket}/{upload['Key']}" for upload in found.uploads]

        def project(attendee: roster.Attendee, row: LabReset) -> None:
            if attendee.namespace:
                _project(labs.project(attendee), row, really)

        parts = [files] if files_only else [project, bucket, files]
        return roster.for_each(labs.attendees, LabReset, *parts)


def _project(cluster: kube.Cluster, row: LabReset, really: bool) -> None:
    found = leftovers.in_project(cluster, cluster.find("pods"), leftovers.RUNNING_KINDS + leftovers.HELPER_KINDS)
    row.items += [f"{kind}/{name}" for kind, name in found if not really or cluster.delete(kind, name)]
    deadline = time.monotonic() + CONFIRM_SECONDS
    volumes = [name for kind, name in found if really and kind == "persistentvolumeclaims"]
    while volumes := [name for name in volumes if cluster.get("persistentvolumeclaims", name)]:
        if time.monotonic() > deadline:
            raise LabError(
                f"The volume {volumes[0]} is still Terminating. A pod that the kit did not make may refer to it."
            )
        time.sleep(0.5)


def _workspace(workspace: Workspace, row: LabReset, really: bool) -> None:
    for record in workspace.root.glob("records/*") if really else ():
        if not ownership.behind_link(workspace.root / "models", workspace.root):
            recover(workspace.model(record.name))  # a killed save may have left the user's files in a hidden folder
    written = workspace_files.written_by_kit(workspace)
    row.left += workspace_files.left_by_reset(workspace, written)
    for path in written:
        if really:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            ownership.remove_empty_parents(path, workspace.root)
        row.items.append(str(path))


def _notebooks(workspace: Workspace, row: LabReset, really: bool) -> None:
    """Put the notebooks back as they are in git's last commit, after a backup of each that was changed."""
    if not (kit.ROOT / ".git").exists():
        return

    def git(*words: str) -> bytes:
        return subprocess.run(["git", "-C", str(kit.ROOT), *words], capture_output=True, check=True).stdout

    changed = {}
    for name in git("ls-tree", "--name-only", "HEAD", "notebooks/").decode().splitlines():
        path, clean = kit.ROOT / name, git("show", f"HEAD:{name}")
        if ownership.behind_link(path, kit.ROOT):
            row.left.append(f"{path}: a link, which is not followed")
        elif not path.exists() or path.read_bytes() != clean:
            changed[path] = clean
            row.items.append(f"the changes to {name}, which are kept in {workspace.root / 'backups'}")
    if really and changed:
        workspace.back_up(filter(Path.exists, changed), kit.ROOT / "notebooks")
        for path, clean in changed.items():
            with writing(path) as partial:
                partial.write_bytes(clean)


def _workbenches(cluster: kube.Cluster, row: LabReset, really: bool) -> None:
    """Reset the files inside each running workbench, by running the kit's copy there."""
    running = [pod for pod in cluster.find("pods", "notebook-name") if pod["status"].get("phase") == "Running"]
    tool = shutil.which("oc") or shutil.which("kubectl")
    if not running:
        row.notes.append("No workbench is running, so its workspace and notebooks are as they were.")
    elif not tool:
        raise LabError("Resetting a workbench's files needs oc or kubectl on PATH.")
    for pod in running:
        place = ["-n", cluster.namespace, pod["metadata"]["name"], "-c", pod["metadata"]["labels"]["notebook-name"]]
        command = [str(tool), "exec", *place, "--", "sh", "-c", IN_WORKBENCH, "sh", *(["--yes"] if really else [])]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        if result.returncode:
            raise LabError(f"In the workbench {pod['metadata']['name']}: {first_line(Exception(result.stderr))}")
        (inside,) = json.loads(result.stdout)["attendees"]
        row.items += inside["items"]
        row.left += inside.get("left", [])  # the workbench may have an earlier release
