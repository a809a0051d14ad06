"""Reading what a checkpoint holds from its own config.json and recipe.yaml, whichever recipe made it."""

from pathlib import Path
from typing import Any

from shrinklab import compat
from shrinklab.config.schemes import SCHEMES
from shrinklab.records import JsonObject
from shrinklab.records.model import Contents, LayerGroup, NumberFormat, Plan
from shrinklab.storage.atomic import read_json

OBSERVERS = {"minmax": "memoryless_minmax", "mse": "mse", "imatrix_mse": "imatrix_mse"}  # llmcompressor's names
METHODS = {"MatchedModifier": "matched", "GPTQModifier": "gptq", "AWQModifier": "awq"}
UNKNOWN_TYPE = "custom"


def describe(folder: Path) -> tuple[Plan, Contents]:
    """Return the settings that a checkpoint's files amount to, and its layer groups in full."""
    config, modifiers = read_json(folder / "config.json")["quantization_config"], _modifiers(folder)
    contents = Contents(
        groups=[_layer_group(group) for group in config["config_groups"].values()],
        ignore=config.get("ignore") or [],
        kv_cache=config.get("kv_cache_scheme"),
        modifiers=list(modifiers),
    )
    arguments = {name: value for modifier in modifiers.values() for name, value in modifier.items()}
    weights = [group.weights for group in contents.groups if group.weights]
    observer = _common([each.observer for each in weights])
    plan = Plan(
        quantization_type=_common([group.quantization_type for group in contents.groups]) or UNKNOWN_TYPE,
        method=_method(contents.modifiers),
        effort=arguments.get("effort"),
        group_size=_common([each.group_size for each in weights]),
        dampening_frac=arguments.get("dampening_frac"),
        observer={theirs: ours for ours, theirs in OBSERVERS.items()}.get(observer, observer),
        smoothing_strength=arguments.get("smoothing_strength"),
    )
    return plan, contents


def _modifiers(folder: Path) -> dict[str, JsonObject]:
    """Return the arguments of each modifier, by its class's name. A recipe nests them in stages and groups."""
    stages = compat.read_saved_recipe(folder / "recipe.yaml").values()
    return {name: arguments for stage in stages for group in stage.values() for name, arguments in group.items()}


def _method(modifiers: list[str]) -> str:
    """Name the method: one of the kit's, or else after the last modifier that does more than round or smooth."""
    known = [method for modifier, method in METHODS.items() if modifier in modifiers]
    others = [name for name in modifiers if name not in ("QuantizationModifier", "SmoothQuantModifier")]
    return known[0] if known else others[-1].removesuffix("Modifier").lower() if others else "rtn"


def _layer_group(group: JsonObject) -> LayerGroup:
    weights, inputs = (NumberFormat(**group[k]) if group.get(k) else None for k in ("weights", "input_activations"))
    return LayerGroup(
        quantization_type=_scheme_name(weights, inputs) if weights else None,
        targets=group["targets"],
        weights=weights,
        input_activations=inputs,
    )


def _scheme_name(weights: NumberFormat, inputs: NumberFormat | None) -> str | None:
    found = (weights.type, weights.num_bits, weights.strategy, inputs.num_bits if inputs else None)
    rows = SCHEMES.values()
    return next((r.name for r in rows if (r.number_type, r.bits, r.strategy, r.activation_bits) == found), None)


def _common(values: list[Any]) -> Any:
    """Return the value that all share, or None if they differ."""
    return values[0] if len(set(values)) == 1 else None
