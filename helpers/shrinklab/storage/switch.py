"""Writes to a folder that a later writer can cancel, so that one that stalls and wakes changes nothing.

Copies and some stores ignore conditions, but no store completes a multipart upload that has been aborted. So a writer
opens one for each object that it will write, announces them, and then aborts those that others have announced. Of any
two writers, at least one sees the other's announcement before it writes.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from botocore.exceptions import BotoCoreError, ClientError

from shrinklab.records import JsonObject
from shrinklab.storage.connection import PART_BYTES, STAMP, Connection, in_parallel, internal, join
from shrinklab.storage.lease import Lease


@dataclass(eq=False)
class PendingObject:
    """An open multipart upload. Nothing shows at its key until `commit`."""

    s3: Connection
    address: JsonObject  # its Key and UploadId
    parts: dict[int, str] = field(default_factory=dict)  # ETags by part number
    committed: bool = False

    def write(self, body: bytes) -> None:
        reply = self.s3.client.upload_part(Bucket=self.s3.bucket, **self.address, PartNumber=1, Body=body)
        self.parts[1] = reply["ETag"]

    def copy(self, key: str, size: int) -> None:
        """Fill it from another object, inside the store."""

        def copy_part(number: int) -> str:
            first, end = (number - 1) * PART_BYTES, min(number * PART_BYTES, size)
            # AWS takes a range only of a large object.
            part = {"CopySourceRange": f"bytes={first}-{end - 1}"} if size > PART_BYTES else {}
            source = {"Bucket": self.s3.bucket, "Key": key}
            reply = self.s3.client.upload_part_copy(
                Bucket=self.s3.bucket, **self.address, PartNumber=number, CopySource=source, **part
            )
            return reply["CopyPartResult"]["ETag"]

        if size:
            self.parts = in_parallel(copy_part, range(1, (size - 1) // PART_BYTES + 2))
        else:
            self.write(b"")

    def commit(self) -> None:
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in self.parts.items()]
        self.s3.client.complete_multipart_upload(
            Bucket=self.s3.bucket, **self.address, MultipartUpload={"Parts": parts}
        )
        self.committed = True


@contextmanager
def sole_writer(lease: Lease, stamped: Sequence[tuple[str, str]]) -> Iterator[list[PendingObject]]:
    """Yield a pending object for each name and stamp, once no earlier writer can commit any of its own."""
    s3, announcement = lease.s3, join(internal(lease.folder, "writers"), lease.nonce)
    pending: list[PendingObject] = []
    try:
        for name, stamp in stamped:
            key = join(lease.folder, name)
            opened = s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key, Metadata={STAMP: stamp})
            pending.append(PendingObject(s3, {"Key": key, "UploadId": opened["UploadId"]}))
        body = json.dumps([each.address for each in pending]).encode()
        s3.client.put_object(Bucket=s3.bucket, Key=announcement, Body=body)
        cancel_others(lease)
        yield pending
    finally:
        with suppress(BotoCoreError, ClientError):  # the next writer does the same
            _cancel(s3, announcement, [each.address for each in pending if not each.committed])


def cancel_others(lease: Lease) -> None:
    """Abort what other writers of the folder have announced."""
    listed = lease.s3.objects(internal(lease.folder, "writers"))
    lease.require_held()
    for nonce, item in listed.items():
        if nonce != lease.nonce and re.fullmatch("[0-9a-f]{32}", nonce):
            _cancel(lease.s3, item["Key"], announced(lease.s3, item["Key"]))


def announced(s3: Connection, announcement: str) -> list[JsonObject]:
    """Read the Key and UploadId of each upload in a writer's announcement."""
    try:
        return json.load(s3.client.get_object(Bucket=s3.bucket, Key=announcement)["Body"])
    except (s3.client.exceptions.NoSuchKey, ValueError):
        return []


def _cancel(s3: Connection, announcement: str, uploads: list[JsonObject]) -> None:
    for upload in uploads:
        s3.abort(upload)
    s3.delete([announcement])
