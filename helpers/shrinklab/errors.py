"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable


class LabError(Exception):
    """A problem that the user can fix. The message names its cause and its remedy."""

    def _render_traceback_(self) -> list[str]:
        """Make Jupyter show the message alone."""
        return [f"{type(self).__name__}: {self}"]


class VerdictFailed(LabError):
    """The verdict on a quantized model is not a pass: it failed, or is inconclusive."""


def nearest(word: object, valid: Iterable[str]) -> str:
    """Return the valid spelling that is closest to a mistyped one."""
    return difflib.get_close_matches(str(word).lower(), list(valid), n=1, cutoff=0)[0]


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, short enough to quote inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
