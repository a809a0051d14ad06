"""Search for the best recipe, confirm it on text that the search never saw, and write it as a settings file."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev

import yaml

from shrinklab.errors import LabError
from shrinklab.quantization.plan import make_plan
from shrinklab.records import now
from shrinklab.records.tuning import Trial, Tuning, UnseenKL, completed
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import say, without_summaries
from shrinklab.storage.atomic import write_text
from shrinklab.storage.workspace import Workspace
from shrinklab.workflows import with_optuna
from shrinklab.workflows.search import Point, Search, default_point
from shrinklab.workflows.trial import Measurement, TrialRunner

PREVIEW_BLOCKS = 2
VARIED = {"method", "dampening_frac", "observer", "group_size", "smoothing_strength"}
LEAST_KL = 1e-12
MOST_ROWS = 2048  # half of the most that num_heldout_samples can be


def tune(
    runner: TrialRunner,
    search: Search,
    name: str,
    workspace: Workspace,
    on_katib: Callable[[str], list[Trial]] | None = None,
) -> Tuning:
    """Run the search with Optuna, or through `on_katib`, which takes a name for the Experiment."""
    recipe, calibration = runner.recipe, runner.text.config
    default = default_point(search, make_plan(recipe, runner.source), calibration.num_calibration_samples)
    fixed = recipe.model_dump(exclude=VARIED, exclude_none=True) | calibration.model_dump()
    identity = fingerprint(runner.source.digest, search.space, fixed, runner.search_rows, runner.text.rows)
    if on_katib:
        trials = on_katib(f"tune-{identity[:12]}")
    else:
        trials = _on_optuna(runner, search, default, workspace.folder("records", name, "tune") / f"{identity}.db")
    # Katib has no conditional spaces, and draws a value for every setting.
    trials = [trial.replace(parameters=search.effective(trial.parameters)) for trial in trials]
    if not completed(trials):
        errors = [trial.error for trial in trials if trial.error]
        raise LabError(
            f"None of the {len(trials)} trials finished. {errors[0] if errors else 'Raise max_tune_minutes.'}"
        )
    winner = _ranked(trials)[0].parameters
    with workspace.step("Confirming the winner"):
        best, usual = (without_summaries(runner.measure)(point, unseen=True) for point in (winner, default))
    runner.keep_only()

    typed = (config.replace(**winner).model_dump(exclude_unset=True) for config in (recipe, calibration))
    chosen = {key: value for values in typed for key, value in values.items() if key in winner}
    if not make_plan(recipe.replace(**winner), runner.source).effort:
        del fixed["effort"]
    file = workspace.folder("records", name) / "winner.yaml"
    write_text(file, yaml.safe_dump({"model_id": runner.source.model_id, **fixed, **chosen}))
    record = Tuning(
        output_path=name,
        created_at=now(),
        quantization_type=recipe.quantization_type,
        runner="katib" if on_katib else "optuna",
        trials=trials,
        winner=chosen,
        unseen_kl=UnseenKL(winner=best.kl, default=usual.kl),
        finding=_finding(best, usual),
        settings_file=file,
    )
    return workspace.save(record)


def _on_optuna(runner: TrialRunner, search: Search, default: Point, study: Path) -> list[Trial]:
    # `ignore` may name layers that a shortened model lacks, so then every trial is run in full.
    previewer = None if runner.recipe.ignore else runner.on_first_blocks(PREVIEW_BLOCKS)
    calibration = runner.text.config
    half = {"num_calibration_samples": max(1, calibration.num_calibration_samples // 2)}

    def after_each(trials: list[Trial]) -> None:
        last = trials[-1]
        outcome = (
            f"kl {last.metrics['kl']:.4f}" if last.metrics else last.error or "its preview was far behind the best"
        )
        say(f"Trial {last.name}, {last.parameters['method']}: {last.state}, {outcome}")
        runner.keep_only(default, *(trial.parameters for trial in _ranked(trials)[:1]))

    preview = without_summaries(lambda point: previewer.measure(point | half).metrics if previewer else {"kl": 0.0})
    measure = without_summaries(lambda point: runner.measure(point).metrics)
    return with_optuna.run(search, study, default, preview, measure, after_each, calibration.seed)


def _ranked(trials: list[Trial]) -> list[Trial]:
    return sorted(completed(trials), key=lambda trial: trial.metrics["kl"])


def _finding(winner: Measurement, default: Measurement) -> str:
    """Say whether the winner beats the default, row by row, by more than chance. The best of many is partly lucky.

    Rows differ severalfold in KL, so it is each row's ratio that is tested.
    """
    from scipy.stats import t

    figures = f"on unseen text: KL {winner.kl:.4f} against {default.kl:.4f}"
    if winner.kl >= default.kl:
        return f"No better than the default {figures}."
    pairs = zip(default.kl_by_row, winner.kl_by_row, strict=True)
    gains = [math.log(max(old, LEAST_KL) / max(new, LEAST_KL)) for old, new in pairs]
    mean, spread = fmean(gains), stdev(gains) if len(gains) > 1 else math.inf
    enough = (
        rows for rows in range(max(2, len(gains)), MOST_ROWS) if mean * rows**0.5 > t.ppf(0.975, rows - 1) * spread
    )
    if (needed := next(enough, None)) == len(gains):
        return f"Better than the default {figures}."
    amount = f"About {2 * needed} held-out rows" if needed else "More held-out rows"
    return (
        f"Ahead of the default {figures}, but on {len(gains)} of its rows that could be chance. "
        f"{amount} would settle it: raise num_heldout_samples, or give more heldout_data."
    )
