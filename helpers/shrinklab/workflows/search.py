"""The definition of a search: its space, objective and limits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from shrinklab.config.job import TuningConfig
from shrinklab.config.recipe import RecipeConfig
from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.quantization.plan import is_named, make_plan, methods_for
from shrinklab.records.model import Plan, SourceModel

SIZE_ALLOWANCE = 1.1  # with no budget, a recipe may be this much larger than the default one
Point = dict[str, str | float]  # values for the settings of a space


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
    # Whether a setting has an effect at a point. That may depend only on settings that come before it in the space.
    matters: Callable[[str, Point], bool] = lambda name, point: True

    def effective(self, point: Point) -> Point:
        """Return the point without the settings that have no effect there."""
        return {name: point[name] for name in self.space if name in point and self.matters(name, point)}


def recipe_search(source: SourceModel, recipe: RecipeConfig, calibration_rows: int, config: TuningConfig) -> Search:
    """Define the search for the least KL divergence. Size is known beforehand, so the space holds only what fits."""
    if recipe.recipe:
        raise LabError("A recipe file sets all that the search would vary. Leave recipe unset, and give a type.")

    def plan_at(point: Point) -> Plan | None:
        try:
            return make_plan(recipe.replace(**point), source)
        except LabError:
            return None

    def matters(name: str, point: Point) -> bool:
        if name == "num_calibration_samples":
            return bool((plan := plan_at(point)) and plan.needs_text)
        if name == "method":
            return True
        options = space[name]
        tried = {name: options.high if isinstance(options, Range) else options[-1]}
        return getattr(plan_at({"method": point["method"], **tried}), name, None) is not None

    plan = make_plan(recipe, source)
    offered = methods_for(SCHEMES[plan.quantization_type], source)
    methods = [method for method in offered if getattr(plan_at({"method": method}), "method", None) == method]
    space: dict[str, list[str] | Range] = {
        "method": methods,
        "dampening_frac": Range(0.005, 0.3, log=True),
        "observer": RecipeConfig.choices("observer"),
        "group_size": _group_sizes(source, plan, config.max_size_ratio),
        "smoothing_strength": ["auto", "0.5", "0.7", "0.85"],
        "num_calibration_samples": [str(n) for n in sorted({max(1, calibration_rows // part) for part in (4, 2, 1)})],
    }
    used = {name: each for name, each in space.items() if any(matters(name, {"method": m}) for m in methods)}
    limits = (config.max_trials, config.parallel_trials, config.max_tune_minutes)
    return Search(used, "kl", "minimize", ("mb", "seconds"), config.search_algorithm, *limits, matters=matters)


def _group_sizes(source: SourceModel, plan: Plan, max_size_ratio: float | None) -> list[str]:
    """List the group sizes that keep the model within the budget, and refuse a budget that none does."""
    scheme, weights = SCHEMES[plan.quantization_type], model_folder.loaded_tensors(source.path)
    rest = [tensor for tensor in weights if not is_named(tensor.name.removesuffix(".weight"), plan.ignore)]
    ignored_bytes = sum(tensor.bytes for tensor in weights) - sum(tensor.bytes for tensor in rest)

    def ratio(group_size: int | None) -> float:
        return (model_folder.predicted_bytes(rest, scheme, group_size) + ignored_bytes) / source.bytes

    budget = max_size_ratio or SIZE_ALLOWANCE * ratio(plan.group_size)
    sizes: list[int | None] = [*scheme.fitting(source.group_sizes)] or [plan.group_size]
    if not (fitting := [str(size or "auto") for size in sizes if ratio(size) <= budget]):
        raise LabError(f"The smallest {scheme.name} model is {ratio(sizes[0]):.3f} of its base. Raise max_size_ratio.")
    return fitting


def default_point(search: Search, plan: Plan, calibration_rows: int) -> Point:
    """Return the point of the space that is nearest to the plan."""
    values = plan.model_dump() | {"num_calibration_samples": calibration_rows}
    point: Point = {}
    for name, options in search.space.items():
        if isinstance(options, Range):
            point[name] = min(max(values[name] or options.low, options.low), options.high)
        else:
            point[name] = str(values[name]) if str(values[name]) in options else options[0]
    return search.effective(point)
