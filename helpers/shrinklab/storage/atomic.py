"""Writing files and folders so that each appears whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shrinklab.errors import LabError
from shrinklab.storage import ownership


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `target` if the block succeeds. The caller holds a lock.

    Hidden entries of the old folder, such as .git/, move to the new one. A link is refused.
    """
    recover(target)
    if target.is_symlink():
        raise LabError(f"{target} is a link, and the kit replaces nothing through a link. Rename it, and run again.")
    fresh, old = _beside(target, "new"), _beside(target, "old")
    fresh.mkdir(parents=True)
    try:
        yield fresh
        if target.exists():
            target.rename(old)
        fresh.rename(target)
    finally:
        recover(target)


def recover(target: Path) -> None:
    """Clear up after a replacement, finished or not."""
    old = _beside(target, "old")
    if os.path.lexists(old) and not os.path.lexists(target):
        old.rename(target)
    for hidden in (path for path in ownership.entries(old) if path.name.startswith(".")):
        if not os.path.lexists(place := target / hidden.relative_to(old)):
            place.parent.mkdir(parents=True, exist_ok=True)
            hidden.rename(place)
    for leftover in (old, _beside(target, "new")):
        leftover.unlink() if leftover.is_symlink() else shutil.rmtree(leftover, ignore_errors=True)


def current(target: Path) -> Path:
    """Return where a folder's files are, which is beside it if a replacement was killed half way."""
    return old if (old := _beside(target, "old")).exists() and not target.exists() else target


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.shrinklab-{suffix}")


@contextmanager
def writing(path: Path, mode: int = 0o664) -> Iterator[Path]:
    """Yield a temporary file that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".partial-", suffix=path.suffix)
    os.close(handle)
    try:
        yield Path(name)
        os.chmod(name, mode)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def write_text(path: Path, text: str, mode: int = 0o664) -> Path:
    with writing(path, mode) as partial:
        partial.write_text(text, encoding="utf-8")
    return path


def write_json(path: Path, value: Any) -> Path:
    return write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LabError(f"{path} is not valid JSON ({error}). Restore it, or move it away and make it again.") from None
