"""Folders of files kept in a bucket: replaced safely, and known to be whole.

Each object carries its SHA-256 as metadata, which also marks it as the kit's. A manifest beside the files lists them,
and says `complete` only when they are all in place.
"""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from boto3.s3.transfer import TransferConfig, create_transfer_manager
from s3transfer.manager import TransferManager
from s3transfer.subscribers import BaseSubscriber

from shrinklab.errors import LabError
from shrinklab.records import Digests, JsonObject
from shrinklab.records.storage import Manifest, StoredFile, Transfer
from shrinklab.runtime import digests, progress
from shrinklab.storage.connection import INTERNAL, THREADS, Connection, join

MANIFEST = "shrinklab-manifest.json"
STAMP = "shrinklab-sha256"
T = TypeVar("T")


class _Counter(BaseSubscriber):
    def on_progress(self, future: Any, bytes_transferred: int, **_: Any) -> None:
        progress.current().advance(bytes_transferred / 1e6)


def _transfers(s3: Connection) -> TransferManager:
    size = 16 * 2**20
    config = TransferConfig(size, THREADS, size, preferred_transfer_client="classic")
    return create_transfer_manager(s3.client, config)


def in_parallel(work: Callable[[str], T], keys: Iterable[str]) -> dict[str, T]:
    keys = list(keys)
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(keys, pool.map(work, keys), strict=True))


def stamps(s3: Connection, folder: str, names: Iterable[str]) -> dict[str, str | None]:
    """Read the SHA-256 that the kit left in each object's metadata. An object that it did not write gives None."""

    def stamp(name: str) -> str | None:
        metadata = s3.client.head_object(Bucket=s3.bucket, Key=join(folder, name))["Metadata"]
        return {key.lower(): value for key, value in metadata.items()}.get(STAMP)

    return in_parallel(stamp, names)


def read_manifest(s3: Connection, folder: str) -> Manifest | None:
    try:
        body = s3.client.get_object(Bucket=s3.bucket, Key=join(folder, MANIFEST))["Body"].read()
    except s3.client.exceptions.NoSuchKey:
        return None
    try:
        return Manifest.parse(json.loads(body), f"{url(s3, folder)}{MANIFEST}")
    except ValueError:
        raise LabError(f"{url(s3, folder)}{MANIFEST} is damaged. Delete it, and upload again.") from None


def _write_manifest(s3: Connection, folder: str, manifest: Manifest) -> None:
    body = manifest.model_dump_json(indent=1).encode()
    s3.client.put_object(Bucket=s3.bucket, Key=join(folder, MANIFEST), Body=body, Metadata={STAMP: "manifest"})


def url(s3: Connection, folder: str) -> str:
    return f"s3://{join(s3.bucket, folder)}/"


def staging(folder: str) -> str:
    parent, _, name = folder.rpartition("/")
    return join(parent, INTERNAL, "staging", name)


def put(s3: Connection, source: Path, files: Digests, folder: str, about: Manifest) -> Transfer:
    """Make the folder hold these files of `source`. Changed ones go to a staging folder first, and are then copied in.

    `about` says what the folder holds. It is completed with the list of files, and stored as the manifest.
    """
    listed = s3.objects(folder)
    stamped = stamps(s3, folder, listed)
    for name, stamp in stamped.items():
        if stamp is None and (name in files or name == MANIFEST or name.endswith(".safetensors")):
            raise LabError(
                f"{url(s3, folder)}{name} was not written by shrinklab, so nothing was sent. "
                "Choose another output_path or s3_prefix, or move that object away."
            )
    about, before = about.replace(folder=folder), read_manifest(s3, folder) or Manifest()

    def intact(name: str) -> bool:
        recorded = before.files.get(name)
        return stamped.get(name) == files[name] and recorded is not None and recorded.etag == listed[name]["ETag"]

    changed = [name for name in files if not intact(name)]
    stale = [name for name, stamp in stamped.items() if stamp and name not in files and name != MANIFEST]
    sent = _stage(s3, source, {name: files[name] for name in changed}, staging(folder))
    if changed or stale:
        _write_manifest(s3, folder, about.replace(complete=False, files=before.files, arriving=[*changed, *stale]))
        _copy_in(s3, {name: files[name] for name in changed}, folder)
        s3.delete([join(folder, name) for name in stale])
        listed = s3.objects(folder)
    entries = {
        name: StoredFile(sha256=digest, bytes=listed[name]["Size"], etag=listed[name]["ETag"])
        for name, digest in files.items()
    }
    manifest = about.replace(complete=True, files=entries)
    if manifest != before:
        _write_manifest(s3, folder, manifest)
    s3.delete([item["Key"] for item in s3.objects(staging(folder)).values()])
    for upload in unfinished_uploads(s3, staging(folder)):
        s3.abort(upload)
    size = sum(entry.bytes for entry in entries.values())
    return Transfer(url=url(s3, folder), bytes=size, bytes_sent=sent, removed=stale)


def _stage(s3: Connection, source: Path, files: Digests, stage: str) -> int:
    """Upload files under their SHA-256, so that an interrupted upload keeps those that it finished."""
    there = s3.objects(stage)
    needed = {digest: source / name for name, digest in files.items() if digest not in there}
    size = sum(path.stat().st_size for path in needed.values())
    progress.current().expect(size / 1e6, "MB")
    with _transfers(s3) as transfers:
        uploads = [
            transfers.upload(str(path), s3.bucket, join(stage, digest), {"Metadata": {STAMP: digest}}, [_Counter()])
            for digest, path in needed.items()
        ]
        for upload in uploads:
            upload.result()
    return size


def _copy_in(s3: Connection, files: Digests, folder: str) -> None:
    with _transfers(s3) as transfers:
        copies = [
            transfers.copy(
                {"Bucket": s3.bucket, "Key": join(staging(folder), digest)},
                s3.bucket,
                join(folder, name),
                {"Metadata": {STAMP: digest}, "MetadataDirective": "REPLACE"},
            )
            for name, digest in files.items()
        ]
        for copy in copies:
            copy.result()


def unfinished_uploads(s3: Connection, folder: str) -> list[JsonObject]:
    # MinIO lists by whole key or not at all, so the prefix is applied here.
    pages = s3.client.get_paginator("list_multipart_uploads").paginate(Bucket=s3.bucket)
    try:
        return [
            item
            for page in pages
            for item in page.get("Uploads", ())
            if item["Key"].startswith(f"{folder}/".lstrip("/"))
        ]
    except s3.client.exceptions.ClientError as error:
        if error.response["Error"].get("Code") in ("AccessDenied", "NotImplemented"):
            return []
        raise


def require_complete(s3: Connection, folder: str) -> Manifest:
    """Return a folder's manifest, after checking that every file is as it was uploaded."""
    manifest, listed = read_manifest(s3, folder), s3.objects(folder)
    if not manifest or not manifest.complete:
        raise LabError(f"{url(s3, folder)} holds no complete upload. Run notebook 05_upload, or `shrinklab upload`.")
    for name, entry in manifest.files.items():
        if listed.get(name, {}).get("ETag") != entry.etag:
            raise LabError(f"{url(s3, folder)}{name} is missing, or has changed since its upload. Upload it again.")
    return manifest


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
        raise LabError(f"The upload to {url(s3, folder)} did not finish. Upload it again.")
    expected = manifest.digests if manifest else {}
    have = digests.of_folder(target, [path for name in names if (path := inside(target, name)).exists()])
    needed = [name for name in names if name not in have or have[name] != expected.get(name)]
    listed = s3.objects(folder)
    for name in set(needed) - set(listed):
        raise LabError(f"{url(s3, folder)}{name} is missing. Upload the folder again.")
    progress.current().expect(sum(listed[name]["Size"] for name in needed) / 1e6, "MB")
    with _transfers(s3) as transfers:
        downloads = [
            transfers.download(s3.bucket, join(folder, n), str(target / n), None, [_Counter()]) for n in needed
        ]
        for download in downloads:
            download.result()
    for name, digest in digests.of_folder(target, [target / name for name in needed]).items():
        if expected.get(name, digest) != digest:
            (target / name).unlink()
            raise LabError(f"{url(s3, folder)}{name} is corrupt: its SHA-256 is not the manifest's. Upload it again.")
