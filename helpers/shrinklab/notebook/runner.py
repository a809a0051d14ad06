"""Running the lessons' notebooks with papermill."""

import logging
import os
import sys
import time
from pathlib import Path

from shrinklab.config.settings import Settings
from shrinklab.errors import LabError, VerdictFailed
from shrinklab.runtime import kit
from shrinklab.runtime.progress import say
from shrinklab.storage.atomic import write_json

MAIN_JOB = ("00", "01", "03", "04", "05", "11")


def notebooks(numbers: list[str]) -> list[Path]:
    """Find notebooks by number. No number means the main job, and `all` means every lesson."""
    known = {path.name[:2]: path for path in sorted(kit.NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))}
    wanted = list(known) if numbers == ["all"] else [Path(n).name.split("_")[0].zfill(2) for n in numbers or MAIN_JOB]
    for number in set(wanted) - set(known):
        raise LabError(f"There is no notebook {number}. Give numbers from {', '.join(known)}, or `all` alone.")
    return [known[number] for number in wanted]


def run(paths: list[Path], settings: Settings, folder: Path) -> None:
    """Run notebooks in order, and keep the executed copies in `folder`.

    It stops at the first failure, except that a model that failed its verdict is still stored, under rejected/.
    """
    seconds = {}
    for index, path in enumerate(paths):
        started = time.monotonic()
        try:
            _execute(path, settings, folder)
        except VerdictFailed:
            for upload in (later for later in paths[index + 1 :] if later.name.startswith("05")):
                _execute(upload, settings, folder)
            raise
        seconds[path.stem] = round(time.monotonic() - started, 1)
        write_json(folder / "seconds.json", seconds)


def _execute(path: Path, settings: Settings, folder: Path) -> None:
    import papermill

    say(f"\n== {path.stem}")
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # this environment's kernel, not one of that name from another clone
    logging.getLogger("papermill").setLevel(logging.ERROR)  # it warns of each setting that a parameter cell leaves out
    parameters = {**settings.given(), "workspace": str(settings.workspace)}
    try:
        papermill.execute_notebook(
            path,
            folder / path.name,
            parameters,
            progress_bar=False,
            stdout_file=sys.stderr,
            extra_arguments=["--log-level=ERROR"],
        )
    except papermill.PapermillExecutionError as error:
        kind = VerdictFailed if error.ename == "VerdictFailed" else LabError
        cause = error.evalue if error.ename in ("LabError", "VerdictFailed") else f"{error.ename}: {error.evalue}"
        raise kind(f"{path.stem} failed in cell [{error.exec_count}]. {cause} See {folder / path.name}.") from None
    except RuntimeError as error:
        raise LabError(f"The kernel of {path.stem} died ({error}). Most often it ran out of memory.") from None
