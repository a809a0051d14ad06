"""The workspace: where stages leave files for each other, each one whole or not at all."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shrinklab.core.errors import LabError

Record = dict[str, Any]

FORMAT = 1
MARKER = ".shrinklab.json"
MADE_BY = {"quantize": "03_quantize", "evaluate": "04_evaluate", "upload": "05_upload", "tune": "09_tune"}
MADE_BY |= {"serve": "06_serve", "load-test": "08_load_test"}
# Everything below these names belongs to the kit. In models/, only folders that hold its provenance file do.
OWNED = ("backups", "base", "cache", "class", "locks", "logs", "minio", "records", "reports", "runs", "settings.yaml")


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        if Path(os.path.expanduser("~")).resolve().is_relative_to(root) or root == root.parent:
            raise LabError(
                f"workspace cannot be {root}: it is, or holds, your home folder. Give it a folder of its own."
            )
        if not (root / MARKER).exists():
            self._claim()
        if read_json(root / MARKER)["format"] > FORMAT:
            raise LabError(f"{root} was written by a newer shrinklab. Upgrade, or choose another workspace.")

    def _claim(self) -> None:
        taken = [name for name in OWNED if (self.root / name).exists()]
        if taken and not (self.root / MARKER).exists():
            raise LabError(
                f"{self.root} has its own '{taken[0]}', which the kit would write to. Choose an empty folder."
            )
        try:
            if not self.root.exists():
                write_text(self.root / ".gitignore", "*\n")
            write_json(self.root / MARKER, {"format": FORMAT})
        except OSError as error:
            raise LabError(
                f"Cannot use {self.root} as workspace: {error.strerror}. Choose a writable folder."
            ) from None

    def folder(self, *parts: str) -> Path:
        path = self.root.joinpath(*parts)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def model(self, name: str) -> Path:
        return self.root / "models" / name

    def record_path(self, name: str, stage: str) -> Path:
        return self.root / "records" / name / f"{stage}.json"

    def save(self, name: str, stage: str, record: Record) -> Record:
        write_json(self.record_path(name, stage), record)
        return record

    def find(self, name: str, stage: str) -> Record | None:
        path = self.record_path(name, stage)
        return read_json(path) if path.exists() else None

    def require(self, name: str, stage: str) -> Record:
        if record := self.find(name, stage):
            return record
        raise self.missing(name, stage)

    def missing(self, name: str, stage: str) -> LabError:
        others = sorted(path.parent.name for path in self.root.glob(f"records/*/{stage}.json"))
        hint = f" Or set output_path to one that has: {', '.join(others)}." if set(others) - {name} else ""
        return LabError(f"'{name}' has no {stage} result. Run notebook {MADE_BY[stage]}, or `shrinklab {stage}`.{hint}")

    @contextmanager
    def lock(self, name: str, wait: bool = False) -> Iterator[None]:
        """Hold a name against other processes. The kernel lets go of it when this process dies."""
        with (self.folder("locks") / name).open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise LabError(
                    f"Another run is using '{name}' in {self.root}. Wait, or use another workspace."
                ) from None
            yield


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `target` if the block succeeds. The caller holds a lock."""
    recover(target)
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
    if old.exists() and not target.exists():
        old.rename(target)
    for leftover in (old, _beside(target, "new")):
        shutil.rmtree(leftover, ignore_errors=True)


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.shrinklab-{suffix}")


@contextmanager
def writing(path: Path, mode: int = 0o664) -> Iterator[Path]:
    """A temporary file that becomes `path` if the block succeeds."""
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
        raise LabError(f"{path} is not valid JSON ({error}). Restore it, or delete it and make it again.") from None


def fingerprint(*parts: Any) -> str:
    """A short name for exactly these values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]
