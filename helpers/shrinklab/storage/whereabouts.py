"""A note in the lab's bucket of the last stage that finished, which is how an instructor sees into a workbench."""

import json
from contextlib import suppress

from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import MARKER, Record
from shrinklab.storage.connection import INTERNAL, Connection, join

NOTE = f"{INTERNAL}/whereabouts.json"


def read(s3: Connection, prefix: str) -> Record:
    try:
        return json.loads(s3.client.get_object(Bucket=s3.bucket, Key=join(prefix, NOTE))["Body"].read())
    except (s3.client.exceptions.NoSuchKey, ValueError):
        return {}


def announce(settings: Settings, stage: str, verdict: Record | None = None) -> None:
    """A stage that has done its work does not fail for want of a bucket."""
    if any((parent / MARKER).exists() for parent in settings.workspace.parents):
        return  # a lesson's scratch work, inside the real workspace
    with suppress(LabError):
        if s3 := Connection.from_variables():
            with s3.explained():
                before = read(s3, settings.s3_prefix)
                earlier = before.get("verdict") if stage != "quantize" else None
                note = {
                    "stage": stage,
                    "verdict": earlier if verdict is None else "pass" if verdict["passed"] else "FAIL",
                }
                if note != before and not (before and stage == "download"):
                    s3.client.put_object(
                        Bucket=s3.bucket, Key=join(settings.s3_prefix, NOTE), Body=json.dumps(note).encode()
                    )
