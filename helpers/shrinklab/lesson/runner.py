"""Run notebooks with papermill: for one model, or for each combination in a batch."""

import itertools
import logging
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from shrinklab.core import checkpoint, kit
from shrinklab.core.errors import LabError, VerdictFailed
from shrinklab.core.progress import say
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, fingerprint, read_json, write_json
from shrinklab.reporting import report, tables

MAIN_JOB = ("00", "01", "03", "04", "05", "11")
VARYING = ("model_id", "quantization_type", "method")
MAX_COMBINATIONS = 100


def notebooks(numbers: list[str]) -> list[Path]:
    known = {path.name[:2]: path for path in sorted(kit.NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))}
    wanted = list(known) if numbers == ["all"] else [Path(n).name.split("_")[0].zfill(2) for n in numbers or MAIN_JOB]
    for number in set(wanted) - set(known):
        raise LabError(f"There is no notebook {number}. Give numbers from {', '.join(known)}, or `all` alone.")
    return [known[number] for number in wanted]


def combinations(values: dict[str, Any]) -> list[Settings]:
    """A list of models, types or methods means one run for each. All are checked before any starts."""
    lists = {name: list(dict.fromkeys(values[name])) for name in VARYING if isinstance(values.get(name), list)}
    picks = list(itertools.islice(itertools.product(*lists.values()), MAX_COMBINATIONS + 1))
    if not 0 < len(picks) <= MAX_COMBINATIONS:
        raise LabError(f"A batch has 1 to {MAX_COMBINATIONS} combinations. Check the lists of {', '.join(lists)}.")
    runs = [Settings.of(**{**values, **dict(zip(lists, pick, strict=True))}) for pick in picks]
    if len({run.output_path for run in runs}) == len(runs):
        return runs
    runs = [run.replace(output_path=_long_name(run, "method" in lists)) for run in runs]
    if len({run.output_path for run in runs}) < len(runs):
        raise LabError("Two runs of this batch would have one name. List each model once, under different names.")
    return runs


def _long_name(settings: Settings, with_method: bool) -> str:
    model = re.sub(r"[^a-z0-9]+", "-", settings.model_id.rstrip("/").rsplit("/", 1)[-1].lower()).strip("-")[:50]
    own = settings.output_path if "output_path" in settings.model_fields_set else ""
    return "-".join(filter(None, [own, model, settings.quantization_type, settings.method if with_method else ""]))


def run(paths: list[Path], runs: list[Settings]) -> None:
    workspace = Workspace(runs[0].workspace)
    with workspace.lock(".run"):
        if len(runs) > 1:
            return _run_batch(paths, runs, workspace)
        try:
            _run_one(paths, runs[0], workspace.folder("runs"))
        finally:
            _summarise(runs[0])


def _run_one(paths: list[Path], settings: Settings, folder: Path) -> None:
    """Stops at the first failure, except that a model that failed its verdict is still stored, under rejected/."""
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


def _summarise(settings: Settings) -> None:
    from shrinklab.reporting import plots

    if records := report.records(settings):
        for stage in ("quantize", "evaluate", "upload"):
            if stage in records:
                print(f"\n{tables.of_stage(stage, records[stage])[0]}")
        print(f"\nReport: {report.write(settings, plots.for_report)}\nNotebooks: {settings.workspace / 'runs'}")


def _run_batch(paths: list[Path], runs: list[Settings], workspace: Workspace) -> None:
    from shrinklab.reporting import plots

    rows: list[Record] = []
    failures = []
    for settings in runs:
        name, outcome = settings.output_path, "done"
        folder = workspace.folder("runs", name)
        mark = folder / "done.json"
        say(f"\n#### {name}")
        try:
            if mark.exists() and read_json(mark) == _state(paths, settings, workspace):
                outcome = "done before"
            else:
                mark.unlink(missing_ok=True)
                _run_one(paths, settings, folder)
                write_json(mark, _state(paths, settings, workspace))
        except LabError as error:
            outcome = "REJECTED" if isinstance(error, VerdictFailed) else "FAILED"
            failures.append(f"{name}: {error}")
        evaluation = outcome != "FAILED" and report.records(settings).get("evaluate")
        if evaluation:
            report.write(settings, plots.for_report)
        rows.append({"model": name, "run": outcome, **(tables.evaluation_row(evaluation) if evaluation else {})})
    print(f"\n{tables.Table('Comparison', rows)}")
    if failures:
        raise LabError(f"{len(failures)} of {len(runs)} runs failed.\n" + "\n".join(failures))


def _state(paths: list[Path], settings: Settings, workspace: Workspace) -> str:
    """All that a finished run depended on, or made."""
    from shrinklab.stages.download import held

    data = [Path(getattr(settings, name)).expanduser() for name in ("calibration_data", "heldout_data")]
    return fingerprint(
        settings.model_dump(),
        [checkpoint.sha256(path) for path in (*paths, *data) if path.is_file()],
        (held(settings) or {}).get("digest"),
        checkpoint.digests(workspace.model(settings.output_path)),
        sorted(report.records(settings)),
        [os.environ.get(name) for name in ("AWS_S3_ENDPOINT", "AWS_S3_BUCKET")],
    )
