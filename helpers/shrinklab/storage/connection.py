"""An S3 connection, as OpenShift AI hands it out, and what its errors mean."""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from shrinklab import compat
from shrinklab.errors import LabError, first_line

VARIABLES = ("AWS_S3_ENDPOINT", "AWS_S3_BUCKET", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION")
CA_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
DEFAULT_BUCKET = "models"
INTERNAL = ".shrinklab"
STAMP = "shrinklab-sha256"
FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
THREADS = 8
PART_BYTES = 16 * 2**20
Key = TypeVar("Key")
T = TypeVar("T")


@dataclass(frozen=True)
class Connection:
    endpoint: str | None
    bucket: str
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    region: str | None = None
    session_token: str | None = field(default=None, repr=False)
    ca_bundle: str | None = None
    local: bool = False
    disk: Path | None = None  # where the workspace's MinIO keeps its data

    @classmethod
    def from_variables(cls, variables: Mapping[str, str] = os.environ) -> Self | None:
        """Read the connection from AWS_* variables. Returns None if there is none, and refuses an incomplete one."""
        endpoint, bucket, access_key, secret_key, region = (variables.get(name, "").strip() for name in VARIABLES)
        if not endpoint and not bucket:
            return None
        if not (access_key and secret_key):
            raise LabError("The S3 connection lacks AWS_ACCESS_KEY_ID or AWS_SECRET_ACCESS_KEY. Fill in both.")
        if endpoint and "://" not in endpoint:
            endpoint = f"https://{endpoint}"
        if endpoint and not re.fullmatch(r"https?://[^\s@]+", endpoint):
            raise LabError("AWS_S3_ENDPOINT should look like https://host:port, with no keys or spaces in it.")
        ca_bundle = ca_bundle_from(variables)
        token = variables.get("AWS_SESSION_TOKEN") or None
        return cls(
            endpoint.rstrip("/") or None,
            bucket or DEFAULT_BUCKET,
            access_key,
            secret_key,
            region or None,
            token,
            ca_bundle,
        )

    def variables(self) -> dict[str, str]:
        values = (self.endpoint, self.bucket, self.access_key, self.secret_key, self.region)
        return {name: value for name, value in zip(VARIABLES, values, strict=True) if value}

    @cached_property
    def client(self) -> Any:
        config = Config(
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"addressing_style": "path" if self.endpoint else "auto"},
            retries={"mode": "standard", "total_max_attempts": 3},
            connect_timeout=10,
            max_pool_connections=8 * THREADS,
            proxies={} if self.local else None,
        )
        session = boto3.Session(self.access_key, self.secret_key, self.session_token, self.region or "us-east-1")
        client = session.client("s3", endpoint_url=self.endpoint, verify=self.ca_bundle or True, config=config)
        compat.use_content_md5(client)
        client.meta.events.register("before-send.s3", _send_small_body_at_once)
        return client

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn boto3's errors into causes and remedies."""
        store = self.endpoint or "AWS S3"
        try:
            yield
        except exceptions.SSLError as error:
            raise LabError(
                f"No trusted TLS connection to {store}. If its certificate is self-signed, point AWS_CA_BUNDLE at its "
                "CA's file. If it speaks plain HTTP, start AWS_S3_ENDPOINT with http://."
            ) from error
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise LabError(
                f"Cannot reach {store}. Check AWS_S3_ENDPOINT and that the store is up; run again."
            ) from error
        except exceptions.ParamValidationError as error:
            raise LabError(f"'{self.bucket}' is not a bucket's name. Correct AWS_S3_BUCKET.") from error
        except exceptions.ClientError as error:
            code = error_code(error)
            if code == "NoSuchBucket":
                message = f"{store} has no bucket '{self.bucket}'. Create it, or correct AWS_S3_BUCKET."
            elif code in ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken"):
                message = f"{store} refuses the keys. Correct AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            elif code in ("AccessDenied", "403"):
                message = (
                    f"These keys may not {error.operation_name} in '{self.bucket}'. Ask for read and write access."
                )
            elif code in FULL or "no space left" in str(error) or (self.disk and code == "IncompleteBody"):
                # MinIO reports a write that fails halfway as a body that was too short.
                full = f"The disk that holds {self.disk}" if self.disk else f"{store}, or the quota of '{self.bucket}',"
                message = f"{full} is full. Make room there, and run again."
            else:
                message = f"{store} refused a request: {first_line(error)}"
            raise LabError(message) from None

    def require_room(self, size: int) -> None:
        """Refuse to write more than fits on the disk of the workspace's MinIO."""
        if self.disk and size > (free := shutil.disk_usage(self.disk).free):
            raise LabError(
                f"The disk that holds {self.disk} is too full: this upload needs {size / 1e6:,.0f} MB while it runs, "
                f"and {free / 1e6:,.0f} MB are free. Make room there, or attach an S3 connection."
            )

    def objects(self, folder: str) -> dict[str, Any]:
        """List every object below a folder, by its path within it. `model` does not match `model-2/`."""
        prefix = f"{folder}/" if folder else ""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        listed = (item for page in pages for item in page.get("Contents", ()))
        return {item["Key"].removeprefix(prefix): item for item in listed if not item["Key"].endswith("/")}

    def subfolders(self, folder: str) -> list[str]:
        """List the names of the folders directly below this one."""
        prefix = f"{folder}/" if folder else ""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix, Delimiter="/")
        return [item["Prefix"].removeprefix(prefix)[:-1] for page in pages for item in page.get("CommonPrefixes", ())]

    def url(self, folder: str) -> str:
        return f"s3://{join(self.bucket, folder)}/"

    def delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), 1000):
            batch = {"Objects": [{"Key": key} for key in keys[start : start + 1000]], "Quiet": True}
            for refusal in self.client.delete_objects(Bucket=self.bucket, Delete=batch).get("Errors", ()):
                raise LabError(f"Cannot delete {refusal['Key']}: {refusal['Message']} Check the keys' rights.")

    def abort(self, upload: Mapping[str, str]) -> None:
        with suppress(self.client.exceptions.NoSuchUpload):
            self.client.abort_multipart_upload(Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    @property
    def description(self) -> str:
        return "the workspace's MinIO" if self.local else self.endpoint or "AWS S3"

    def with_bucket(self, bucket: str) -> Self:
        """Return this connection with another bucket. The two share their client, which is slow to make."""
        other = replace(self, bucket=bucket)
        vars(other)["client"] = self.client
        return other

    def probe(self, prefix: str) -> None:
        """Write, read and delete one small object."""
        key, body = join(prefix, INTERNAL, f"probe-{secrets.token_hex(8)}"), secrets.token_bytes(16)
        with self.explained():
            self.client.put_object(Bucket=self.bucket, Key=key, Body=body)
            returned = self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            self.delete([key])
        if returned != body:
            raise LabError(f"{self.endpoint} returned other bytes than it was given. Check AWS_S3_ENDPOINT.")


def _send_small_body_at_once(request: Any, **_: Any) -> None:
    """Skip the wait for `100 Continue`. MinIO locks the object meanwhile, so a writer lost then would block others."""
    if int(request.headers.get("Content-Length", 0)) < 2**16:
        request.headers.pop("Expect", None)


def ca_bundle_from(variables: Mapping[str, str]) -> str | None:
    """Return the file of trusted CAs that a workbench or a pod was given, if any."""
    return next(filter(None, (variables.get(name, "").strip() for name in CA_VARIABLES)), None)


def error_code(error: exceptions.ClientError) -> str:
    return error.response["Error"].get("Code", "")


def in_parallel(work: Callable[[Key], T], keys: Iterable[Key]) -> dict[Key, T]:
    keys = list(keys)
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(keys, pool.map(work, keys), strict=True))


def internal(folder: str, purpose: str) -> str:
    """Return the key under which the kit keeps something for a folder: beside it, where no server downloads it."""
    parent, _, name = folder.rpartition("/")
    return join(parent, INTERNAL, purpose, name)


def join(*parts: str) -> str:
    """Join the parts of an S3 key, leaving out empty ones."""
    return "/".join(part for part in parts if part)
