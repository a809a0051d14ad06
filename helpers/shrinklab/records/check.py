"""The result of the environment check."""

from shrinklab.errors import LabError
from shrinklab.records import Record


class Check(Record):
    check: str
    passed: bool
    blocking: bool  # a failure that would stop the main job
    detail: str


class Readiness(Record):
    """The result of `check`."""

    profile: str
    ready: bool
    lines: list[Check]

    def require_ready(self) -> None:
        """Raise LabError with every failure that would stop the main job."""
        if not self.ready:
            raise LabError(" ".join(f"{line.check}: {line.detail}" for line in self.lines if line.blocking))
