"""The prefetch cache: models, data sets and finished results that an instructor put in S3 or on a shared disk."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.records import Digests
from shrinklab.records.storage import Manifest, StoredFile
from shrinklab.runtime import digests
from shrinklab.storage import folders, minio, ownership
from shrinklab.storage.atomic import read_json, replacing, write_text
from shrinklab.storage.connection import join
from shrinklab.storage.workspace import Workspace


class PrefetchCache:
    """Named folders, each with a manifest, below `location`. A blank location is a cache that holds nothing."""

    def __init__(self, location: str, workspace: Workspace) -> None:
        self.location, self._workspace = location, workspace
        self._disk = None if location.startswith("s3://") else Path(location).expanduser()

    def manifest(self, name: str) -> Manifest | None:
        """Read the manifest of a folder, or return None if the cache does not hold it."""
        if not self.location:
            return None
        if self._disk is None:
            with minio.connect_to(self.location, self._workspace) as (s3, root):
                return folders.read_manifest(s3, join(root, name))
        if not self._disk.is_dir():
            raise LabError(f"prefetched is {self.location}, which is not a folder. Correct it, or leave it unset.")
        path = self._disk / name / folders.MANIFEST
        return Manifest.parse(read_json(path), path) if path.exists() else None

    def put(self, name: str, source: Path, files: Digests, about: Manifest | None = None) -> None:
        """Store these files of `source` as a folder of the cache."""
        about = (about or Manifest()).replace(kind="prefetched")
        if self._disk is None:
            with minio.connect_to(self.location, self._workspace) as (s3, root):
                folders.put(s3, source, files, join(root, name), about)
            return
        if (self._disk / name).exists():
            if not (before := self.manifest(name)):
                raise LabError(f"{self._disk / name} was not made by shrinklab. Set prefetched to an empty folder.")
            for path in ownership.foreign(self._disk / name, [*before.files, folders.MANIFEST]):
                raise LabError(f"{path} is not the kit's, and would be lost. Move it, or choose another prefetched.")
        entries = {file: StoredFile(sha256=files[file], bytes=(source / file).stat().st_size) for file in files}
        with replacing(self._disk / name) as fresh:
            _copy(source, fresh, files)
            write_text(fresh / folders.MANIFEST, about.replace(complete=True, files=entries).model_dump_json(indent=1))

    def get(self, name: str, manifest: Manifest, target: Path) -> None:
        """Copy a folder of the cache into `target`, and check each file against the manifest."""
        if self._disk is None:
            with minio.connect_to(self.location, self._workspace) as (s3, root):
                return folders.get(s3, join(root, name), list(manifest.files), target)
        _copy(self._disk / name, target, manifest.files)
        for file, digest in digests.of_folder(target, [target / file for file in manifest.files]).items():
            if digest != manifest.files[file].sha256:
                raise LabError(f"{self._disk / name / file} is corrupt. Run `shrinklab prefetch` again.")


def _copy(source: Path, target: Path, files: Iterable[str]) -> None:
    for file in files:
        shutil.copyfile(source / file, folders.inside(target, file))
