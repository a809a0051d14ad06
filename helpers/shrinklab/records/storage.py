"""Uploads, exports, and the manifests of stored folders."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from shrinklab.records import Digests, Record, StageResult, Versioned
from shrinklab.records.evaluation import Evaluation, Verdict
from shrinklab.records.model import ModelIdentity, Plan, Quantization


class Transfer(Record):
    url: str
    bytes: int
    bytes_sent: int
    removed: list[str]


class Judgement(Record):
    """A verdict, and when it was reached. Format 1 has no date."""

    verdict: Verdict
    judged_at: datetime | None = None


class Upload(StageResult, Transfer):
    """The result of `upload`."""

    stage = "upload"
    store: str
    folder: str
    seconds: float
    verdict: Verdict
    files: Digests
    judged_at: datetime | None = None
    prefixes: list[str] = []  # each s3_prefix that this name has been uploaded to
    withdrawn: list[str] = []  # the addresses of published copies that the verdict has withdrawn

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and stored.get("format") == 1 and isinstance(stored.get("folder"), str):
            return {"prefixes": [re.sub("(^|/)(rejected/)?[^/]+$", "", stored["folder"], count=1)], **stored}
        return stored

    def require_pass(self) -> None:
        """Raise VerdictFailed if the model was stored under rejected/."""
        self.verdict.require_pass(self.output_path, self.url)


class StoredFile(Record):
    sha256: str
    bytes: int
    etag: str | None = None


class FinishedStages(Record):
    quantize: Quantization
    evaluate: Evaluation


class Manifest(Versioned):
    """The list of files beside a stored folder, and what the folder holds."""

    kind: Literal["model", "base", "results", "prefetched"] | None = None
    folder: str | None = None  # where it was written: a copy of the folder names the original
    complete: bool = False
    files: dict[str, StoredFile] = {}
    arriving: list[str] = []  # being replaced, while it is not complete
    base: ModelIdentity | None = None
    plan: Plan | None = None
    verdict: Verdict | None = None
    judged_at: datetime | None = None
    withdrawn: bool = False  # it was published, and its latest verdict is not a pass
    model_id: str | None = None  # this and the rest are for prefetched folders
    revision: str | None = None
    records: FinishedStages | None = None

    @property
    def digests(self) -> Digests:
        return {name: entry.sha256 for name, entry in self.files.items()}


class Export(Record):
    """The result of `export`."""

    path: Path
    weights: str  # GGUF's name for their type
    bytes: int
    verdict: str | None = None  # the latest on the checkpoint, in words
