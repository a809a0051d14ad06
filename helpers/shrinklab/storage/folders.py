"""Folders of files kept in a bucket: replaced safely, and known to be whole.

Each object carries its SHA-256 as metadata, which also marks it as the kit's. A manifest beside the files lists them,
and says `complete` only when they are all in place.
"""

from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.records import Digests
from shrinklab.records.storage import Manifest, Transfer
from shrinklab.runtime import digests, progress
from shrinklab.storage import transfers, writer
from shrinklab.storage.connection import Connection
from shrinklab.storage.download_check import LOADED, MANIFEST
from shrinklab.storage.manifests import read_manifest, stamps
from shrinklab.storage.transfers import unfinished_uploads

__all__ = ["MANIFEST", "get", "inside", "put", "read_manifest", "require_complete", "stamps", "unfinished_uploads"]


def put(s3: Connection, source: Path, files: Digests, folder: str, about: Manifest) -> Transfer:
    """Make the folder hold these files of `source`. `about` says what they are, and is completed as the manifest."""
    return writer.run(s3, folder, lambda writing: writing.put(source, files, about))


def require_complete(s3: Connection, folder: str) -> Manifest:
    """Return a folder's manifest, after checking that every file is as it was uploaded, with no stray beside it."""
    manifest, listed = read_manifest(s3, folder), s3.objects(folder)
    _require_not_withdrawn(s3, folder, manifest)
    if not manifest or not manifest.complete:
        raise LabError(f"{s3.url(folder)} holds no complete upload. Run notebook 05_upload, or `shrinklab upload`.")
    for name, entry in manifest.files.items():
        if listed.get(name, {}).get("ETag") != entry.etag:
            raise LabError(f"{s3.url(folder)}{name} is missing, or has changed since its upload. Upload it again.")
    for name in filter(LOADED.fullmatch, sorted(listed.keys() - manifest.files.keys())):
        raise LabError(f"{s3.url(folder)}{name} is not part of the upload, and a server would load it. Move it away.")
    return manifest


def _require_not_withdrawn(s3: Connection, folder: str, manifest: Manifest | None) -> None:
    if manifest and manifest.withdrawn and manifest.verdict:
        raise LabError(
            f"{s3.url(folder)} was withdrawn, since its latest verdict is {manifest.verdict.outcome}. "
            "It is published again when `shrinklab evaluate` gives it a pass."
        )


def inside(folder: Path, name: str) -> Path:
    """Return the local path for a listed file, and refuse a name that points outside the folder."""
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise LabError(f"The stored folder lists '{name}', which points outside it. Remove that entry.")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def get(s3: Connection, folder: str, names: list[str], target: Path) -> None:
    """Fetch files, and check them against the manifest if the folder has one. Correct files already there stay."""
    manifest = read_manifest(s3, folder)
    if manifest and not manifest.complete:
        _require_not_withdrawn(s3, folder, manifest)
        raise LabError(f"The upload to {s3.url(folder)} did not finish. Upload it again.")
    expected = manifest.digests if manifest else {}
    have = digests.of_folder(target, [path for name in names if (path := inside(target, name)).exists()])
    needed = [name for name in names if name not in have or have[name] != expected.get(name)]
    listed = s3.objects(folder)
    for name in set(needed) - set(listed):
        raise LabError(f"{s3.url(folder)}{name} is missing. Upload the folder again.")
    progress.current().expect(sum(listed[name]["Size"] for name in needed) / 1e6, "MB")
    transfers.fetch(s3, folder, needed, target)
    for name, digest in digests.of_folder(target, [target / name for name in needed]).items():
        if expected.get(name, digest) != digest:
            (target / name).unlink()
            raise LabError(f"{s3.url(folder)}{name} is corrupt: its SHA-256 is not the manifest's. Upload it again.")
