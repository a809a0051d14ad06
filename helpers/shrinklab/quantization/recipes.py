"""From a plan to llmcompressor's recipe, and the conditions under which its stock modifiers run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
from llmcompressor.recipe import Recipe

from shrinklab import compat
from shrinklab.config.schemes import SCHEMES
from shrinklab.models.families import Family
from shrinklab.quantization import kv_cache
from shrinklab.quantization.contents import OBSERVERS
from shrinklab.quantization.matched.modifier import MatchedModifier
from shrinklab.records.model import Plan
from shrinklab.runtime import arithmetic, device


def build_scheme(plan: Plan) -> QuantizationScheme:
    """Return compressed-tensors' description of the plan's number formats."""
    row = SCHEMES[plan.quantization_type]
    scheme = preset_name_to_scheme(row.preset, ["Linear"])
    changes = row.weights(plan.group_size).model_dump(include={"strategy", "group_size"})
    scheme.weights = scheme.weights.model_copy(update=changes | {"observer": OBSERVERS[plan.observer or "imatrix_mse"]})
    return scheme


def build_recipe(plan: Plan, ignore: list[str], family: Family | None) -> list[Any]:
    """Return the modifiers that carry out the plan."""
    cache = kv_cache.scheme() if plan.kv_cache else None
    target = {"config_groups": {"group_0": build_scheme(plan)}, "ignore": ignore, "kv_cache_scheme": cache}
    if plan.method == "matched":
        tuning = {"effort": plan.effort, "smoothing_strength": plan.smoothing_strength}
        return [MatchedModifier(**target, dampening_frac=plan.dampening_frac, **tuning)]
    # AWQ's duo scaling divides by zero where all the layers that read a signal are ignored.
    recipe = [AWQModifier(duo_scaling=not plan.ignore)] if plan.method == "awq" else []
    if family and (strength := plan.smoothing_strength):
        recipe.append(SmoothQuantModifier(smoothing_strength=strength, mappings=family.smoothing_mappings))
    if plan.method == "gptq":
        return [*recipe, GPTQModifier(**target, dampening_frac=plan.dampening_frac)]
    return [*recipe, QuantizationModifier(**target)]


def as_modifiers(recipe: Any) -> list[Any]:
    """Return the modifiers of anything that `oneshot` takes as a recipe, or none for None."""
    return [] if recipe is None else Recipe.create_instance(recipe).modifiers


def pipeline_for(modifiers: list[Any]) -> str:
    """Name llmcompressor's pipeline for these modifiers. Most calibrate each on its own, one after another."""
    needed = {"MatchedModifier": "matched", "QADModifier": "sequential"}
    return next((needed[name] for each in modifiers if (name := type(each).__name__) in needed), "independent")


def spelled_out(modifiers: list[Any]) -> list[Any]:
    """Return all the arguments of these modifiers, so that two recipes can be compared."""
    spelled = []
    for modifier in modifiers:
        state = {name for name in type(modifier).model_fields if name.endswith("_")}
        config = modifier.resolved_config.model_dump() if hasattr(modifier, "resolved_config") else None
        arguments = modifier.model_dump(exclude={"group", "scheme", "config_groups", *state}, warnings=False)
        spelled.append([type(modifier).__name__, arguments, config])
    return spelled


@contextmanager
def running_stock_modifiers(model: Any) -> Iterator[None]:
    """Speed up calibration: use faster products, and compute logits, which nothing reads, for one token of each row."""

    def first_token(head: Any, args: Any) -> Any:
        return None if hasattr(head, "quantization_scheme") else args[0][:, :1]

    with (
        nullcontext() if device.has_gpu() else compat.awq_without_a_gpu(),
        arithmetic.fast_linears(),
        model.get_output_embeddings().register_forward_pre_hook(first_token),
    ):
        yield
