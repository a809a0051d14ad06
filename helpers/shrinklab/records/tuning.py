"""The trials of a search, and its result."""

from pathlib import Path
from typing import Literal

from shrinklab.records import Record, StageResult


class Trial(Record):
    name: str
    state: Literal["complete", "pruned", "failed", "running"]
    parameters: dict[str, str | float]
    metrics: dict[str, float]
    error: str | None = None
    trial_seconds: float | None = None


def completed(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.state == "complete"]


def pareto_front(trials: list[Trial], cost: str, objective: str = "kl") -> list[Trial]:
    """List the completed trials that no other beats in both cost and objective, cheapest first."""
    front: list[Trial] = []
    for trial in sorted(completed(trials), key=lambda each: (each.metrics[cost], each.metrics[objective])):
        if not front or trial.metrics[objective] < front[-1].metrics[objective]:
            front.append(trial)
    return front


class UnseenKL(Record):
    winner: float
    default: float


class Tuning(StageResult):
    """The result of `tune`."""

    stage = "tune"
    quantization_type: str
    runner: str
    trials: list[Trial]
    winner: dict[str, str | int | float]
    unseen_kl: UnseenKL
    finding: str
    settings_file: Path
