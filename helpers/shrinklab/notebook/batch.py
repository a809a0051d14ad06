"""`shrinklab run`: the notebooks for one model, or for each combination in a settings file's lists."""

import itertools
import os
from pathlib import Path
from typing import Any

from shrinklab.api.names import named
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError, VerdictFailed
from shrinklab.notebook import runner
from shrinklab.records.evaluation import Evaluation
from shrinklab.report import page, tables
from shrinklab.runtime import digests
from shrinklab.runtime.progress import say
from shrinklab.storage.atomic import read_json, write_json
from shrinklab.storage.workspace import Workspace

VARYING = ("model_id", "quantization_type", "method", "recipe", "kv_cache")
MAX_COMBINATIONS = 100


def combinations(values: dict[str, Any]) -> list[Settings]:
    """Return the settings of one run for each combination of the lists. All are checked before any starts."""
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
    own, recipe = settings.given().get("output_path"), settings.recipe
    return "-".join(filter(None, [own, settings.model.base_name, recipe.variant, recipe.method if with_method else ""]))


def run(paths: list[Path], runs: list[Settings]) -> None:
    """Run these notebooks with each of the settings, and end with a summary."""
    workspace = Workspace(runs[0].workspace)
    with workspace.lock(".run"):
        if len(runs) > 1:
            return _run_several(paths, runs, workspace)
        try:
            runner.run(paths, runs[0], workspace.folder("runs"))
        finally:
            _summarise(named(runs[0]).output_path, workspace)


def _write_report(name: str, workspace: Workspace) -> Path:
    from shrinklab.report import plots

    return page.write(name, workspace, plots.for_report)


def _summarise(name: str, workspace: Workspace) -> None:
    if records := page.current_records(name, workspace):
        for stage in ("quantize", "evaluate", "upload"):
            if stage in records:
                print(f"\n{tables.of_record(records[stage])[0]}")
        print(f"\nReport: {_write_report(name, workspace)}\nNotebooks: {workspace.root / 'runs'}")


def _run_several(paths: list[Path], runs: list[Settings], workspace: Workspace) -> None:
    """Skip the runs that are done, carry on after a failure, and compare the results."""
    rows: list[dict[str, Any]] = []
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
                runner.run(paths, settings, folder)
                write_json(mark, _state(paths, settings, workspace))
        except LabError as error:
            outcome = "REJECTED" if isinstance(error, VerdictFailed) else "FAILED"
            failures.append(f"{name}: {error}")
        name = named(settings).output_path
        rows.append({"model": name, "run": outcome})
        if outcome != "FAILED" and isinstance(
            found := page.current_records(name, workspace).get("evaluate"), Evaluation
        ):
            _write_report(name, workspace)
            rows[-1] |= tables.evaluation_row(found)
    print(f"\n{tables.Table('Comparison', rows)}")
    if failures:
        raise LabError(f"{len(failures)} of {len(runs)} runs failed.\n" + "\n".join(failures))


def _state(paths: list[Path], settings: Settings, workspace: Workspace) -> str:
    """Return a fingerprint of all that a finished run depended on, or made."""
    from shrinklab.models.download import on_disk

    data = [
        Path(text).expanduser() for text in (settings.calibration.calibration_data, settings.evaluation.heldout_data)
    ]
    source, settings = on_disk(settings.model, workspace), named(settings)
    return digests.fingerprint(
        settings.values(),
        [digests.sha256(path) for path in (*paths, *data) if path.is_file()],
        source and source.digest,
        digests.of_folder(workspace.model(settings.output_path)),
        sorted(page.current_records(settings.output_path, workspace)),
        [os.environ.get(name) for name in ("AWS_S3_ENDPOINT", "AWS_S3_BUCKET")],
    )
