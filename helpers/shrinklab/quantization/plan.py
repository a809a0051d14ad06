"""Working out what a run will do: the recipe settings, with every `auto` resolved for one model."""

import re
from pathlib import Path

from shrinklab.config.recipe import RecipeConfig
from shrinklab.config.schemes import SCHEMES, Scheme
from shrinklab.errors import LabError
from shrinklab.models import families, model_folder
from shrinklab.records.model import Plan, SourceModel

MATCHED_DAMPENING = 0.05
GPTQ_DAMPENING = 0.1
GPTQ_SMOOTHING = 0.7
TUNING = ("effort", "group_size", "dampening_frac", "observer", "smoothing_strength")


def make_plan(recipe: RecipeConfig, source: SourceModel, recipe_file: Path | None = None) -> Plan:
    """Resolve the recipe for this model, and refuse one that cannot work on it.

    A setting that has no effect is None. `recipe_file` is a copy of the `recipe` setting's file, if that is in S3.
    """
    if source.dtype not in ("BF16", "F16", "F32"):
        raise LabError(f"{source.model_id} stores {source.dtype} weights. Choose a model in 16 or 32 bit floats.")
    if recipe.recipe:
        from shrinklab.quantization import contents, own_recipes

        plan, _ = contents.describe_recipe(own_recipes.read(recipe, recipe_file))
        return plan.replace(recipe=recipe.variant, ignore=recipe.ignored_layers)
    scheme, family = SCHEMES[recipe.quantization_type], families.FAMILIES.get(source.model_type)
    group_size, (method, note) = _group_size(scheme, recipe, source), _method(scheme, recipe, source)
    strength = recipe.smoothing_strength if scheme.smoothed and method != "awq" else None
    has_mappings = bool(family and family.is_dense_llama)
    if not has_mappings and (method == "awq" or (strength and method != "matched")):
        raise LabError(
            f"AWQ and SmoothQuant need a Llama's layout, and this is {source.model_type}. "
            "Leave method and smoothing_strength unset, or give a recipe file with this model's mappings."
        )
    if has_mappings and scheme.smoothed and method == "gptq" and strength is None:
        strength = GPTQ_SMOOTHING
    observer = recipe.observer or {"matched": "imatrix_mse", "gptq": scheme.gptq_observer}.get(method, "minmax")
    dampening = {"matched": MATCHED_DAMPENING, "gptq": GPTQ_DAMPENING}.get(method)
    return Plan(
        quantization_type=scheme.name,
        method=method,
        effort=recipe.effort if method == "matched" else None,
        group_size=group_size,
        dampening_frac=dampening and (recipe.dampening_frac or dampening),
        observer=None if method == "matched" and scheme.bits == 8 else observer,  # it clips no 8-bit weight
        smoothing_strength=strength,
        note=note,
        kv_cache=recipe.kv_cache,
        ignore=recipe.ignored_layers,
        calibrated=scheme.calibrated or bool(recipe.kv_cache),
    )


def methods_for(scheme: Scheme, source: SourceModel) -> list[str]:
    """List the methods that can give this model this scheme, the best first."""
    family = families.FAMILIES.get(source.model_type)
    able = {"matched": bool(family), "awq": bool(family and family.is_dense_llama)}
    return [method for method in scheme.methods if able.get(method, True)]


def unused_settings(recipe: RecipeConfig, plan: Plan) -> list[str]:
    """Name the settings that the user changed, and that have no effect on this plan."""
    if recipe.recipe:
        unused = ["quantization_type", "method", *TUNING]
    else:
        unused = [name for name in TUNING if getattr(plan, name) is None]
    return [name for name in unused if getattr(recipe, name) != RecipeConfig.model_fields[name].default]


def _method(scheme: Scheme, recipe: RecipeConfig, source: SourceModel) -> tuple[str, str]:
    """Return the method that will run, and why if it is not the one that was asked for."""
    if recipe.method == "matched" and "matched" not in scheme.methods:
        best = methods_for(scheme, source)[0]
        return best, f"`matched` has no grid for {scheme.name}, which gets the best stock method for it: {best}."
    if recipe.method in ("matched", "gptq") and source.model_type not in families.FAMILIES:
        return "gptq", f"A {source.model_type} model gets stock GPTQ, with no smoothing."
    return recipe.method, ""


def _group_size(scheme: Scheme, recipe: RecipeConfig, source: SourceModel) -> int | None:
    """Return the group size, or None if the scheme offers no choice of one."""
    if not scheme.group_sizes:
        return None
    if not (fitting := scheme.fitting(_fitting_sizes(recipe, source))):
        raise LabError(
            f"No {scheme.name} group size ({', '.join(map(str, scheme.group_sizes))}) divides every layer of this "
            f"model. Use {' or '.join(source.predicted_bytes)}."
        )
    if len(scheme.group_sizes) == 1:
        return None
    if (asked := recipe.group_size) and asked not in fitting:
        raise LabError(f"group_size {asked} does not divide every layer of this model. These do: {fitting}.")
    return asked or fitting[0]


def is_named(layer: str, names: list[str]) -> bool:
    """Tell whether a layer, or a module that holds it, has one of these names or matches one of the `re:` patterns."""
    return any(re.match(n[3:], layer) if n.startswith("re:") else f"{layer}.".startswith(f"{n}.") for n in names)


def _fitting_sizes(recipe: RecipeConfig, source: SourceModel) -> list[int]:
    """List the group sizes that divide every layer that is not ignored."""
    if not (ignored := recipe.ignored_layers):
        return source.group_sizes
    tensors = model_folder.loaded_tensors(source.path)
    return model_folder.fitting_group_sizes(
        [t for t in tensors if not is_named(t.name.removesuffix(".weight"), ignored)]
    )
