"""A note in an attendee's bucket of the last stage that they finished. `shrinklab status` reads it."""

from shrinklab.records import Record
from shrinklab.records.evaluation import Verdict
from shrinklab.storage.connection import INTERNAL, Connection, join

KEY = f"{INTERNAL}/whereabouts.json"


class AttendeeProgress(Record):
    stage: str
    verdict: str | None = None


def read(s3: Connection, prefix: str) -> AttendeeProgress | None:
    try:
        body = s3.client.get_object(Bucket=s3.bucket, Key=join(prefix, KEY))["Body"].read()
        return AttendeeProgress.model_validate_json(body)
    except (s3.client.exceptions.NoSuchKey, ValueError):
        return None


def write(s3: Connection, prefix: str, stage: str, verdict: Verdict | None = None) -> None:
    """Note that a stage has finished. The last verdict stands until there is a new one, or a new model."""
    before = read(s3, prefix)
    standing = before.verdict if before and stage != "quantize" else None
    note = AttendeeProgress(stage=stage, verdict=verdict.label if verdict else standing)
    if note != before and not (before and stage == "download"):
        s3.client.put_object(Bucket=s3.bucket, Key=join(prefix, KEY), Body=note.model_dump_json().encode())
