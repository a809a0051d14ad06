"""Search for the best recipe, confirm it on text that the search never saw, and write it as a settings file."""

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
    fixed = recipe.model_dump(include={"quantization_type", "effort"}) | calibration.model_dump()
    identity = fingerprint(runner.source.digest, search.space, fixed, runner.search_rows, runner.text.rows)
    if on_katib:
        trials = on_katib(f"tune-{identity[:12]}")
    else:
        trials = _on_optuna(runner, search, default, workspace.folder("records", name, "tune") / f"{identity}.db")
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
    previewer, calibration = runner.on_first_blocks(PREVIEW_BLOCKS), runner.text.config
    half = {"num_calibration_samples": max(1, calibration.num_calibration_samples // 2)}

    def after_each(trials: list[Trial]) -> None:
        last = trials[-1]
        outcome = (
            f"kl {last.metrics['kl']:.4f}" if last.metrics else last.error or "its preview was far behind the best"
        )
        say(f"Trial {last.name}, {last.parameters['method']}: {last.state}, {outcome}")
        runner.keep_only(default, *(trial.parameters for trial in _ranked(trials)[:1]))

    preview = without_summaries(lambda point: previewer.measure(point | half).metrics)
    measure = without_summaries(lambda point: runner.measure(point).metrics)
    return with_optuna.run(search, study, default, preview, measure, after_each, calibration.seed)


def _ranked(trials: list[Trial]) -> list[Trial]:
    return sorted(completed(trials), key=lambda trial: trial.metrics["kl"])


def _finding(winner: Measurement, default: Measurement) -> str:
    """Say whether the winner beats the default, row by row, by more than chance. The best of many is partly lucky."""
    from scipy.stats import t

    gains = [old - new for old, new in zip(default.kl_by_row, winner.kl_by_row, strict=True)]
    figures = f"on unseen text: KL {winner.kl:.4f} against {default.kl:.4f}"
    if len(gains) > 1 and fmean(gains) > t.ppf(0.975, len(gains) - 1) * stdev(gains) / len(gains) ** 0.5:
        return f"Better than the default {figures}."
    return f"No better than the default {figures}."
