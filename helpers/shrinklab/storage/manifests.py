"""How the kit knows its own objects in a bucket: a stamp on each, and a manifest in each folder."""

import json
from collections.abc import Iterable

from shrinklab.errors import LabError
from shrinklab.records.storage import Manifest
from shrinklab.storage.connection import STAMP, Connection, in_parallel, join
from shrinklab.storage.download_check import MANIFEST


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
        return Manifest.parse(json.loads(body), f"{s3.url(folder)}{MANIFEST}")
    except ValueError:
        raise LabError(f"{s3.url(folder)}{MANIFEST} is damaged. Rename it, and upload the same model again.") from None
