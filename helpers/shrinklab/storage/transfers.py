"""Sending and fetching files in parallel, with progress."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig, create_transfer_manager
from s3transfer.manager import TransferManager
from s3transfer.subscribers import BaseSubscriber

from shrinklab.records import JsonObject
from shrinklab.runtime import progress
from shrinklab.storage.connection import PART_BYTES, STAMP, THREADS, Connection, error_code, join


class _Counter(BaseSubscriber):
    def on_progress(self, future: Any, bytes_transferred: int, **_: Any) -> None:
        progress.current().advance(bytes_transferred / 1e6)


def _manager(s3: Connection) -> TransferManager:
    config = TransferConfig(PART_BYTES, THREADS, PART_BYTES, preferred_transfer_client="classic")
    return create_transfer_manager(s3.client, config)


def send(s3: Connection, paths: Mapping[str, Path], folder: str) -> int:
    """Upload files, each named and stamped with its SHA-256, and return their size."""
    size = sum(path.stat().st_size for path in paths.values())
    progress.current().expect(size / 1e6, "MB")
    with _manager(s3) as manager:
        uploads = [
            manager.upload(str(path), s3.bucket, join(folder, digest), {"Metadata": {STAMP: digest}}, [_Counter()])
            for digest, path in paths.items()
        ]
        for upload in uploads:
            upload.result()
    return size


def fetch(s3: Connection, folder: str, names: Iterable[str], target: Path) -> None:
    with _manager(s3) as manager:
        downloads = [manager.download(s3.bucket, join(folder, n), str(target / n), None, [_Counter()]) for n in names]
        for download in downloads:
            download.result()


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
        if error_code(error) in ("AccessDenied", "NotImplemented"):
            return []
        raise
