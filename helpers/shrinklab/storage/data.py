"""Data that the settings place in S3, which is how an attendee's own text reaches a pod."""

from collections.abc import Callable
from pathlib import Path

from shrinklab.core.errors import LabError
from shrinklab.core.settings import DATA, Settings
from shrinklab.core.workspace import Workspace, fingerprint
from shrinklab.storage import folders, minio
from shrinklab.storage.shelf import Shelf


def with_local_data(settings: Settings) -> Settings:
    """The same settings, with each s3:// data file or folder replaced by a copy in the workspace."""
    remote = [name for name in DATA if getattr(settings, name).startswith("s3://")]
    workspace, shelf = Workspace(settings.workspace), Shelf(settings)
    local = {name: _copy(getattr(settings, name), workspace) for name in remote}
    if not settings.data_dir and (manifest := shelf.manifest("data")):
        local["data_dir"] = _cached(workspace, manifest, lambda copy: shelf.get("data", manifest, copy))
    return settings.replace(**local)


def require_remote(settings: Settings) -> None:
    """For settings that are bound for a pod."""
    for name in ("model_id", "prefetched", "data_dir", "calibration_data", "heldout_data"):
        if (value := getattr(settings, name)) and Path(value).expanduser().exists():
            raise LabError(f"Pods cannot read {value}. Put it in the bucket, and set {name} to its s3:// address.")


def _cached(workspace: Workspace, identity: object, fetch: Callable[[Path], None]) -> str:
    copy = workspace.folder("cache", fingerprint(identity))
    with workspace.lock(f".data-{copy.name}", wait=True):
        if not (copy / ".whole").exists():
            fetch(copy)
            (copy / ".whole").touch()
    return str(copy)


def _copy(url: str, workspace: Workspace) -> str:
    with minio.connect_to(url, workspace) as (s3, folder):
        listed, file = s3.objects(folder), ""
        if not listed:
            folder, _, file = folder.rpartition("/")
            listed = {name: item for name, item in s3.objects(folder).items() if name == file}
        if not listed:
            raise LabError(f"There is nothing at {url}. Correct the address, or upload the data first.")
        identity = (url, {name: item["ETag"] for name, item in listed.items()})
        return str(Path(_cached(workspace, identity, lambda copy: folders.get(s3, folder, list(listed), copy)), file))
