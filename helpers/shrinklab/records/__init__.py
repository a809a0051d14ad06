"""The typed results that stages return, and that the workspace and the bucket store as JSON.

A stored record carries a format number. A new field with a default needs no new format, since older records still
parse. A change of meaning or shape does: raise FORMAT, and migrate the older shape in a validator of its record.
"""

from datetime import UTC, datetime
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from shrinklab.errors import LabError

FORMAT = 2
JsonObject = dict[str, Any]  # for documents whose shape is someone else's, such as Kubernetes objects
Digests = dict[str, str]  # the SHA-256 of each file, by its path within a folder


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Versioned(Record):
    """A record that is stored on its own."""

    format: int = FORMAT

    @field_validator("format")
    @classmethod
    def _migrated(cls, _: int) -> int:
        return FORMAT

    @classmethod
    def parse(cls, stored: Any, where: object) -> Self:
        """Read stored JSON of this format or an earlier one. `where` names it in errors."""
        if isinstance(stored, dict) and isinstance(number := stored.get("format"), int) and number > FORMAT:
            raise LabError(f"{where} was written by a newer shrinklab. Upgrade to read it.")
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc'])) or 'its content'}: {problem['msg']}"
            raise LabError(f"{where} is damaged ({cause}). Restore it, or move it away and make it again.") from None


class StageResult(Versioned):
    """What a stage found out about the model named `output_path`."""

    stage: ClassVar[str]  # names its file in the workspace
    output_path: str
    created_at: datetime | None = None  # format 1 has no date


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
