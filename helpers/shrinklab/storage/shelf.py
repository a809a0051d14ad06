"""The place that `prefetched` names: folders that an instructor put in S3 or on a shared disk."""

import shutil
from pathlib import Path

from shrinklab.core import checkpoint
from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import FORMAT, Record, Workspace, read_json, replacing, write_json
from shrinklab.storage import folders, minio
from shrinklab.storage.connection import join


class Shelf:
    def __init__(self, settings: Settings) -> None:
        self.place, self._workspace = settings.prefetched, Workspace(settings.workspace)
        self._disk = None if self.place.startswith("s3://") else Path(self.place).expanduser()

    def manifest(self, name: str) -> Record | None:
        """None if there is no shelf, or this is not on it."""
        if not self.place:
            return None
        if self._disk is None:
            with minio.connect_to(self.place, self._workspace) as (s3, root):
                return folders.read_manifest(s3, join(root, name))
        if not self._disk.is_dir():
            raise LabError(f"prefetched is {self.place}, which is not a folder. Correct it, or leave it unset.")
        return read_json(path) if (path := self._disk / name / folders.MANIFEST).exists() else None

    def put(self, name: str, source: Path, files: dict[str, str], **about: object) -> None:
        if self._disk is None:
            with minio.connect_to(self.place, self._workspace) as (s3, root):
                folders.put(s3, source, files, join(root, name), {"kind": "prefetched", **about})
            return
        if (self._disk / name).exists() and not self.manifest(name):
            raise LabError(f"{self._disk / name} was not made by shrinklab. Set prefetched to an empty folder.")
        entries = {file: {"sha256": digest, "bytes": (source / file).stat().st_size} for file, digest in files.items()}
        with replacing(self._disk / name) as fresh:
            _copy(source, fresh, files)
            write_json(fresh / folders.MANIFEST, {"format": FORMAT, "complete": True, **about, "files": entries})

    def get(self, name: str, manifest: Record, target: Path) -> None:
        if self._disk is None:
            with minio.connect_to(self.place, self._workspace) as (s3, root):
                return folders.get(s3, join(root, name), list(manifest["files"]), target)
        _copy(self._disk / name, target, manifest["files"])
        for file, digest in checkpoint.digests(target, [target / file for file in manifest["files"]]).items():
            if digest != manifest["files"][file]["sha256"]:
                raise LabError(f"{self._disk / name / file} is corrupt. Run `shrinklab prefetch` again.")


def _copy(source: Path, target: Path, files: Record) -> None:
    for file in files:
        shutil.copyfile(source / file, folders.inside(target, file))
