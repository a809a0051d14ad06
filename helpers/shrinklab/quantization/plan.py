"""Working out what a run will do: the recipe settings, with every `auto` resolved for one model."""

from shrinklab.config.recipe import RecipeConfig
from shrinklab.config.schemes import SCHEMES, Scheme
from shrinklab.errors import LabError
from shrinklab.models import families
from shrinklab.records.model import Plan, SourceModel

MATCHED_DAMPENING = 0.05
GPTQ_DAMPENING = 0.1
GPTQ_SMOOTHING = 0.7


def make_plan(recipe: RecipeConfig, source: SourceModel) -> Plan:
    """Resolve the recipe for this model, and refuse one that cannot work on it."""
    scheme, method, note = SCHEMES[recipe.quantization_type], recipe.method, ""
    strength = recipe.smoothing_strength if scheme.smoothed and method != "awq" else None
    if source.dtype not in ("BF16", "F16", "F32"):
        raise LabError(f"{source.model_id} stores {source.dtype} weights. Choose a model in 16 or 32 bit floats.")
    if source.model_type not in families.FAMILIES:
        if method == "awq" or strength:
            raise LabError(
                f"AWQ and smoothing need a {families.listed()} model, and this is {source.model_type}. "
                "Use method gptq or rtn, with smoothing_strength unset."
            )
        if method in ("matched", "gptq"):
            method, note = "gptq", f"A {source.model_type} model gets stock GPTQ, with no smoothing."
    elif scheme.smoothed and method == "gptq" and strength is None:
        strength = GPTQ_SMOOTHING
    observers = {"matched": "imatrix_mse", "gptq": scheme.gptq_observer}
    dampening = {"matched": MATCHED_DAMPENING, "gptq": GPTQ_DAMPENING}.get(method)
    return Plan(
        quantization_type=scheme.name,
        method=method,
        effort=recipe.effort if method == "matched" else None,
        group_size=_group_size(scheme, recipe.group_size, source) if scheme.group_sizes else None,
        dampening_frac=dampening and (recipe.dampening_frac or dampening),
        observer=recipe.observer or observers.get(method, "minmax"),
        smoothing_strength=strength,
        note=note,
        kv_cache=recipe.kv_cache,
        ignore=recipe.ignored_layers,
    )


def _group_size(scheme: Scheme, asked: int | None, source: SourceModel) -> int:
    if not (fitting := scheme.fitting(source.group_sizes)):
        raise LabError(
            f"No {scheme.name} group size ({', '.join(map(str, scheme.group_sizes))}) divides every layer of this "
            f"model. Use {' or '.join(source.predicted_bytes)}."
        )
    if asked and asked not in fitting:
        raise LabError(f"group_size {asked} does not divide every layer of this model. These do: {fitting}.")
    return asked or fitting[0]
