"""Run a search on this machine with Optuna. The study is a file, so an interrupted one carries on."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from shrinklab.errors import first_line
from shrinklab.records.tuning import Trial
from shrinklab.workflows.search import Point, Range, Search

PRUNE_RATIO = 1.15  # a trial whose preview is this many times the best preview is not run in full
PRUNED_PER_TRIAL = 3  # the search also ends after this many pruned trials for each of max_trials
STATES: dict[TrialState, Any] = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


def run(
    search: Search,
    file: Path,
    first: Point,
    preview: Callable[[Point], dict[str, float]],
    measure: Callable[[Point], dict[str, float]],
    after_each: Callable[[list[Trial]], None],
    seed: int = 0,
) -> list[Trial]:
    """Try points, starting from `first`, and return every trial of the study. The caller holds a lock on `file`.

    Pruned, repeated and interrupted trials do not count towards `max_trials`.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = f"sqlite:///{file}"
    study = optuna.create_study(storage=storage, study_name="recipe", direction=search.direction, load_if_exists=True)
    for cut_off in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(cut_off.number, state=TrialState.FAIL)
        study.enqueue_trial(cut_off.params)
    if not study.trials:
        study.enqueue_trial(first)
    deadline = time.monotonic() + 60 * search.max_minutes
    while time.monotonic() < deadline and _wants_more(study, search):
        own_seed = seed + len(study.trials)  # so that a resumed study does not repeat its first draws
        samplers = {
            "tpe": optuna.samplers.TPESampler(n_startup_trials=4, seed=own_seed),
            "random": optuna.samplers.RandomSampler(own_seed),
        }
        study.sampler = samplers[search.algorithm]
        trial = _ask(study, search)
        if any(
            each.params == trial.params for each in study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
        ):
            study.tell(trial, state=TrialState.PRUNED)  # a repeat, which has no preview and is not listed
            continue
        try:
            trial.report(previewed := preview(trial.params)[search.objective], step=0)
            earlier = [each.intermediate_values[0] for each in study.get_trials(states=[TrialState.COMPLETE])]
            if previewed > PRUNE_RATIO * min(earlier, default=previewed):
                study.tell(trial, state=TrialState.PRUNED)
            else:
                metrics = measure(trial.params)
                trial.set_user_attr(
                    "metrics", {name: metrics[name] for name in (search.objective, *search.extra_metrics)}
                )
                study.tell(trial, metrics[search.objective])
        except Exception as error:
            trial.set_user_attr("error", first_line(error))
            study.tell(trial, state=TrialState.FAIL)
        after_each(_records(study))
    return _records(study)


def _wants_more(study: optuna.Study, search: Search) -> bool:
    counted = sum(bool(trial.user_attrs) for trial in study.trials)
    return (
        counted < search.max_trials
        and len(study.get_trials(states=[TrialState.PRUNED])) < PRUNED_PER_TRIAL * search.max_trials
    )


def _ask(study: optuna.Study, search: Search) -> optuna.Trial:
    """Start a trial, with a value for each setting that has an effect beside those drawn before it."""
    trial = study.ask()
    for name, options in search.space.items():
        if not search.matters(name, trial.params):
            continue
        if isinstance(options, Range):
            trial.suggest_float(name, options.low, options.high, log=options.log)
        else:
            trial.suggest_categorical(name, options)
    return trial


def _records(study: optuna.Study) -> list[Trial]:
    return [
        Trial(
            name=str(trial.number),
            state=STATES[trial.state],
            parameters=trial.params,
            metrics=trial.user_attrs.get("metrics", {}),
            error=trial.user_attrs.get("error", "interrupted") if trial.state == TrialState.FAIL else None,
        )
        for trial in study.get_trials(states=list(STATES))
        if trial.state != TrialState.PRUNED or trial.intermediate_values
    ]
