"""Which lock file suits this machine. It uses the standard library alone, since it runs before any install."""

from pathlib import Path

from shrinklab.runtime import kit

ALL = (kit.LOCK,)


def for_this_machine() -> Path:
    return kit.LOCK
