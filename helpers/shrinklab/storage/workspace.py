"""The workspace: the folder in which stages keep their models, records, caches and logs."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from shrinklab.errors import LabError
from shrinklab.records import FORMAT, StageResult
from shrinklab.runtime import progress
from shrinklab.storage import ownership
from shrinklab.storage.atomic import read_json, write_json, write_text

Result = TypeVar("Result", bound=StageResult)
MARKER = ".shrinklab.json"
NOTEBOOK_OF = {
    "quantize": "03_quantize",
    "evaluate": "04_evaluate",
    "upload": "05_upload",
    "load-test": "08_load_test",
    "tune": "09_tune",
}
# The kit writes below these names without asking, so a folder that already has one cannot become a workspace.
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
        """Return a folder of the workspace, which is created if need be."""
        path = self.root.joinpath(*parts)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def model(self, name: str) -> Path:
        return self.root / "models" / name

    def record_path(self, name: str, stage: str) -> Path:
        return self.root / "records" / name / f"{stage}.json"

    def save(self, record: Result) -> Result:
        """Store a stage's result, in place of the model's last one from that stage."""
        write_json(self.record_path(record.output_path, record.stage), record.model_dump(mode="json"))
        return record

    def find(self, name: str, kind: type[Result]) -> Result | None:
        """Read a model's stored result of this kind, if it has one."""
        path = self.record_path(name, kind.stage)
        return kind.parse(read_json(path), path) if path.exists() else None

    def require(self, name: str, kind: type[Result]) -> Result:
        if record := self.find(name, kind):
            return record
        raise self.missing(name, kind.stage)

    def missing(self, name: str, stage: str) -> LabError:
        """Return the error for a stage that has not been run on this model."""
        others = sorted(path.parent.name for path in self.root.glob(f"records/*/{stage}.json"))
        hint = f" Or set output_path to one that has: {', '.join(others)}." if set(others) - {name} else ""
        remedy = f"Run notebook {NOTEBOOK_OF[stage]}, or `shrinklab {stage}`."
        return LabError(f"'{name}' has no {stage} result. {remedy}{hint}")

    def back_up(self, files: Iterable[Path], root: Path) -> Path:
        """Copy files into a new folder of backups/, by their paths below `root`, and return that folder."""
        backup = self._new_backup()
        for file in files:
            (copy := backup / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, copy)
        return backup

    def discard(self, folder: Path, written: Iterable[Path]) -> None:
        """Delete the files of a folder that the kit wrote, and move whatever else is there, or a link, to backups/."""
        for file in written:
            if not ownership.behind_link(file, folder.parent):
                file.unlink(missing_ok=True)
        if all(map(ownership.is_real_folder, [folder, *folder.rglob("*")])):
            shutil.rmtree(folder)  # only empty folders are left
        elif os.path.lexists(folder):
            kept = shutil.move(folder, self._new_backup() / folder.name)
            progress.say(f"What you changed or added in {folder} is kept in {kept}.")

    def _new_backup(self) -> Path:
        return self.folder("backups", f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")

    def step(self, label: str) -> AbstractContextManager[progress.Progress]:
        """Show the progress of a block, and send what libraries print to logs/libraries.log."""
        return progress.step(label, self.folder("logs") / "libraries.log")

    def quiet(self) -> AbstractContextManager[None]:
        """Send what libraries print to logs/libraries.log, and show nothing."""
        return progress.quiet(self.folder("logs") / "libraries.log")

    @contextmanager
    def lock(self, name: str, wait: bool = False) -> Iterator[None]:
        """Lock a name against other processes. The operating system releases the lock if this process dies."""
        with (self.folder("locks") / name).open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise LabError(
                    f"Another run is using '{name}' in {self.root}. Wait, or use another workspace."
                ) from None
            yield
