"""What is searched, for what, and for how long."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shrinklab.core import checkpoint
from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record
from shrinklab.quantization.plan import LLAMA_LIKE, make_plan

SIZE_ALLOWANCE = 1.1  # with no budget, a recipe may be this much larger than the default one


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False


@dataclass(frozen=True)
class Search:
    space: dict[str, list[str] | Range]
    objective: str
    direction: Literal["minimize", "maximize"]
    extra_metrics: tuple[str, ...]
    algorithm: str
    max_trials: int
    parallel_trials: int
    max_minutes: float


def recipe_search(settings: Settings, base: Record) -> Search:
    """The least KL divergence within a size budget. Size is known beforehand, so the space holds only what fits."""
    plan, weights = make_plan(settings, base), checkpoint.loaded_tensors(Path(base["path"]))
    scheme, familiar = plan.quantization_type, base["model_type"] in LLAMA_LIKE

    def ratio(group_size: int | None) -> float:
        return checkpoint.predicted_bytes(weights, scheme, group_size) / base["bytes"]

    budget = settings.max_size_ratio or SIZE_ALLOWANCE * ratio(plan.group_size)
    sizes = base["group_sizes"] if scheme == "int4" else [None]
    if not (fitting := [str(size) for size in sizes if ratio(size) <= budget]):
        raise LabError(f"The smallest {scheme} model is {ratio(sizes[0]):.3f} of its base. Raise max_size_ratio.")
    rows = settings.num_calibration_samples
    space: dict[str, list[str] | Range] = {
        "method": ["matched", "gptq", "awq", "rtn"] if familiar else ["gptq", "rtn"],
        "dampening_frac": Range(0.005, 0.3, log=True),
        "observer": ["minmax", "mse", "imatrix_mse"],
        "num_calibration_samples": [str(count) for count in sorted({max(1, rows // 4), max(1, rows // 2), rows})],
    }
    if scheme == "int4":
        space["group_size"] = fitting
    if scheme == "int8" and familiar:
        space["smoothing_strength"] = ["auto", "0.5", "0.7", "0.85"]
    limits = (settings.max_trials, settings.parallel_trials, settings.max_tune_minutes)
    return Search(space, "kl", "minimize", ("mb", "seconds"), settings.search_algorithm, *limits)


def default_point(search: Search, settings: Settings, base: Record) -> Record:
    """The recipe that the settings give, or the nearest that the space holds."""
    values = make_plan(settings, base).record() | {"num_calibration_samples": settings.num_calibration_samples}
    point: Record = {}
    for name, options in search.space.items():
        if isinstance(options, Range):
            point[name] = min(max(values[name] or options.low, options.low), options.high)
        else:
            point[name] = str(values[name]) if str(values[name]) in options else options[0]
    return point


def finished(trials: list[Record]) -> list[Record]:
    return [trial for trial in trials if trial["state"] == "complete"]


def pareto_front(trials: list[Record], cost: str, objective: str = "kl") -> list[Record]:
    """The finished trials that no other beats in both cost and objective."""
    front: list[Record] = []
    for trial in sorted(finished(trials), key=lambda each: (each["metrics"][cost], each["metrics"][objective])):
        if not front or trial["metrics"][objective] < front[-1]["metrics"][objective]:
            front.append(trial)
    return front
