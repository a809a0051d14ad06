"""A lease on a folder of a bucket, which makes writers take turns.

It is an object that holds its owner's nonce. Conditional writes take and renew it, and it expires by the store's clock.
A store may ignore the conditions, and an owner may stall past its expiry: storage/switch.py is safe in both cases.
"""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime

from botocore.exceptions import BotoCoreError, ClientError

from shrinklab.runtime.progress import say
from shrinklab.storage.connection import Connection, error_code, internal

SECONDS = 20.0  # without a renewal, after which another writer may take it
POLL_SECONDS = 0.25
REFUSALS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey", "NotImplemented")


class Displaced(Exception):
    """Another writer has taken the folder over."""


@dataclass(frozen=True)
class _Stored:
    nonce: str
    etag: str
    age: float = field(compare=False)  # in seconds, by the store's clock


class Lease:
    def __init__(self, s3: Connection, folder: str) -> None:
        self.s3, self.folder, self.nonce = s3, folder, secrets.token_hex(16)
        self._key, self._writes = internal(folder, "leases"), 0

    def is_held(self) -> bool:
        stored = self._read()
        return stored is not None and stored.nonce == self.nonce

    def require_held(self) -> None:
        if not self.is_held():
            raise Displaced

    def acquire(self) -> None:
        """Take the lease, waiting for as long as another writer renews it."""
        said = False
        while (stored := self._read()) is None or stored.nonce != self.nonce:
            if stored is None or stored.age > SECONDS:
                self._replace(stored)
                continue
            if not said:
                say(f"Waiting for another upload to {self.s3.url(self.folder)}, or {SECONDS:.0f} s if that has died.")
                said = True
            time.sleep(POLL_SECONDS)

    def renew(self) -> None:
        # MinIO lets IfMatch succeed on a missing key, so the write alone would bring back a lease that was lost.
        if (stored := self._read()) and stored.nonce == self.nonce:
            self._replace(stored)

    def release(self) -> None:
        if self.is_held():
            self.s3.delete([self._key])

    def _read(self) -> _Stored | None:
        try:
            reply = self.s3.client.get_object(Bucket=self.s3.bucket, Key=self._key)
        except self.s3.client.exceptions.NoSuchKey:
            return None
        age = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]) - reply["LastModified"]
        nonce = ""
        with suppress(ValueError, KeyError, TypeError):  # a damaged lease is nobody's, and expires as any other
            nonce = json.load(reply["Body"])["nonce"]
        return _Stored(nonce, reply["ETag"].strip('"'), age.total_seconds())  # some Ceph releases refuse the quotes

    def _replace(self, stored: _Stored | None) -> None:
        """Write the lease, unless it has changed since it was read."""
        self._writes += 1  # the same body would keep its ETag
        body = json.dumps({"nonce": self.nonce, "writes": self._writes}).encode()
        request = {"Bucket": self.s3.bucket, "Key": self._key, "Body": body}
        try:
            self.s3.client.put_object(**request, **({"IfMatch": stored.etag} if stored else {"IfNoneMatch": "*"}))
        except ClientError as error:
            if error_code(error) not in REFUSALS:
                raise
            time.sleep(POLL_SECONDS)  # for a rival's write to show
            if self._read() == stored:  # the condition holds, so this store cannot evaluate it
                self.s3.client.put_object(**request)


@contextmanager
def holding(s3: Connection, folder: str) -> Iterator[Lease]:
    """Hold a folder's lease for the length of the block."""
    lease, finished = Lease(s3, folder), threading.Event()

    def keep() -> None:
        while not finished.wait(SECONDS / 5):
            with suppress(BotoCoreError, ClientError):  # the writer meets the same error, and reports it
                lease.renew()

    lease.acquire()
    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield lease
    finally:
        finished.set()
        keeper.join()
        with suppress(BotoCoreError, ClientError):  # it expires
            lease.release()
