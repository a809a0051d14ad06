"""From a plan to llmcompressor's recipe, and the conditions under which its stock modifiers run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

from shrinklab import compat
from shrinklab.config.schemes import SCHEMES
from shrinklab.models.families import Family
from shrinklab.quantization.contents import OBSERVERS
from shrinklab.quantization.matched.modifier import MatchedModifier
from shrinklab.records.model import Plan
from shrinklab.runtime import arithmetic, device


def build_scheme(plan: Plan) -> QuantizationScheme:
    """Return compressed-tensors' description of the plan's number formats."""
    row = SCHEMES[plan.quantization_type]
    scheme = preset_name_to_scheme(row.preset, ["Linear"])
    changes = {"strategy": row.strategy, "group_size": plan.group_size, "observer": OBSERVERS[str(plan.observer)]}
    scheme.weights = scheme.weights.model_copy(update=changes)
    return scheme


def build_recipe(plan: Plan, ignore: list[str], family: Family | None) -> list[Any]:
    """Return the modifiers that carry out the plan."""
    target = {"config_groups": {"group_0": build_scheme(plan)}, "ignore": ignore}
    if plan.method == "matched":
        tuning = {"effort": plan.effort, "smoothing_strength": plan.smoothing_strength}
        return [MatchedModifier(**target, dampening_frac=plan.dampening_frac, **tuning)]
    recipe = [AWQModifier()] if plan.method == "awq" else []
    if family and (strength := plan.smoothing_strength):
        recipe.append(SmoothQuantModifier(smoothing_strength=strength, mappings=family.smoothing_mappings))
    if plan.method == "gptq":
        return [*recipe, GPTQModifier(**target, dampening_frac=plan.dampening_frac)]
    return [*recipe, QuantizationModifier(**target)]


@contextmanager
def running_stock_modifiers(model: Any) -> Iterator[None]:
    """Speed up calibration: use faster products, and compute logits, which nothing reads, for one token of each row."""
    with (
        nullcontext() if device.has_gpu() else compat.awq_without_a_gpu(),
        arithmetic.fast_linears(),
        model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, :1]),
    ):
        yield
