"""The definition of a search: its space, objective and limits."""

from dataclasses import dataclass
from typing import Literal

from shrinklab.config.job import TuningConfig
from shrinklab.config.recipe import RecipeConfig
from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.models.families import FAMILIES
from shrinklab.quantization.plan import make_plan
from shrinklab.records.model import Plan, SourceModel

SIZE_ALLOWANCE = 1.1  # with no budget, a recipe may be this much larger than the default one
Point = dict[str, str | float]  # a value for each setting of a space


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


def recipe_search(source: SourceModel, recipe: RecipeConfig, calibration_rows: int, config: TuningConfig) -> Search:
    """Define the search for the least KL divergence. Size is known beforehand, so the space holds only what fits."""
    plan, weights = make_plan(recipe, source), model_folder.loaded_tensors(source.path)
    scheme, has_family = SCHEMES[plan.quantization_type], source.model_type in FAMILIES

    def ratio(group_size: int | None) -> float:
        return model_folder.predicted_bytes(weights, scheme, group_size) / source.bytes

    budget = config.max_size_ratio or SIZE_ALLOWANCE * ratio(plan.group_size)
    sizes: list[int | None] = [*scheme.fitting(source.group_sizes)] or [None]
    if not (fitting := [str(size) for size in sizes if ratio(size) <= budget]):
        raise LabError(f"The smallest {scheme.name} model is {ratio(sizes[0]):.3f} of its base. Raise max_size_ratio.")
    counts = sorted({max(1, calibration_rows // divisor) for divisor in (4, 2, 1)})
    space: dict[str, list[str] | Range] = {
        "method": RecipeConfig.choices("method") if has_family else ["gptq", "rtn"],
        "dampening_frac": Range(0.005, 0.3, log=True),
        "observer": RecipeConfig.choices("observer"),
        "num_calibration_samples": [str(count) for count in counts],
    }
    if scheme.group_sizes:
        space["group_size"] = fitting
    if scheme.smoothed and has_family:
        space["smoothing_strength"] = ["auto", "0.5", "0.7", "0.85"]
    limits = (config.max_trials, config.parallel_trials, config.max_tune_minutes)
    return Search(space, "kl", "minimize", ("mb", "seconds"), config.search_algorithm, *limits)


def default_point(search: Search, plan: Plan, calibration_rows: int) -> Point:
    """Return the point of the space that is nearest to the plan."""
    values = plan.model_dump() | {"num_calibration_samples": calibration_rows}
    point: Point = {}
    for name, options in search.space.items():
        if isinstance(options, Range):
            point[name] = min(max(values[name] or options.low, options.low), options.high)
        else:
            point[name] = str(values[name]) if str(values[name]) in options else options[0]
    return point
