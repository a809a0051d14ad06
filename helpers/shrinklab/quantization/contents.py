"""Reading what a checkpoint holds from its own config.json and recipe.yaml, whichever recipe made it."""

from pathlib import Path
from typing import Any

from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

from shrinklab import compat
from shrinklab.config.schemes import CUSTOM, SCHEMES
from shrinklab.records import JsonObject
from shrinklab.records.model import Contents, LayerGroup, NumberFormat, Plan
from shrinklab.storage.atomic import read_json

OBSERVERS = {"minmax": "memoryless_minmax", "mse": "mse", "imatrix_mse": "imatrix_mse"}  # llmcompressor's names
METHODS = {"MatchedModifier": "matched", "GPTQModifier": "gptq", "AWQModifier": "awq"}


def describe(folder: Path) -> tuple[Plan, Contents]:
    """Return the settings that a checkpoint's files amount to, and its layer groups in full."""
    stages = compat.read_saved_recipe(folder / "recipe.yaml").values()
    modifiers = [entry for stage in stages for group in stage.values() for entry in group.items()]
    return _describe(read_json(folder / "config.json")["quantization_config"], modifiers)


def describe_recipe(modifiers: list[Any]) -> tuple[Plan, Contents]:
    """Return the same for llmcompressor's modifiers, before they have run."""
    configs = [each.resolved_config.model_dump() for each in modifiers if hasattr(each, "resolved_config")]
    config = {
        "config_groups": dict(enumerate(group for each in configs for group in each["config_groups"].values())),
        "kv_cache_scheme": next((each["kv_cache_scheme"] for each in configs if each["kv_cache_scheme"]), None),
    }
    return _describe(config, [(type(modifier).__name__, dict(modifier)) for modifier in modifiers])


def _describe(config: JsonObject, modifiers: list[tuple[str, JsonObject]]) -> tuple[Plan, Contents]:
    contents = Contents(
        groups=[_layer_group(group) for name, group in config["config_groups"].items() if name != compat.READER_HINT],
        ignore=config.get("ignore") or [],
        kv_cache=config.get("kv_cache_scheme"),
        modifiers=[name for name, _ in modifiers],
    )
    arguments = {name: value for _, modifier in modifiers for name, value in modifier.items()}
    weights = [group.weights for group in contents.groups if group.weights]
    row = SCHEMES.get(_common([group.quantization_type for group in contents.groups if group.weights]))
    method, observer = _method(contents.modifiers), _common([each.observer for each in weights])
    if method == "matched" and row and row.bits == 8:
        observer = None
    plan = Plan(
        quantization_type=row.name if row else CUSTOM,
        method=method,
        effort=arguments.get("effort"),
        group_size=None if row and len(row.group_sizes) == 1 else _common([each.group_size for each in weights]),
        dampening_frac=arguments.get("dampening_frac"),
        observer={theirs: ours for ours, theirs in OBSERVERS.items()}.get(observer, observer),
        smoothing_strength=arguments.get("smoothing_strength"),
        kv_cache="fp8" if contents.kv_cache else None,
        calibrated=any(modifier.get("requires_calibration_data") for _, modifier in modifiers),
    )
    return plan, contents


def _method(modifiers: list[str]) -> str:
    """Name the method: one of the kit's, or else after the last modifier that does more than round or smooth."""
    known = [method for modifier, method in METHODS.items() if modifier in modifiers]
    others = [name for name in modifiers if name not in ("QuantizationModifier", "SmoothQuantModifier")]
    return known[0] if known else others[-1].removesuffix("Modifier").lower() if others else "rtn"


def _layer_group(group: JsonObject) -> LayerGroup:
    weights, inputs = (NumberFormat(**group[k]) if group.get(k) else None for k in ("weights", "input_activations"))
    return LayerGroup(
        quantization_type=_scheme_name(weights, inputs) if weights and not group.get("output_activations") else None,
        targets=group["targets"],
        weights=weights,
        input_activations=inputs,
    )


def rounding(arguments: QuantizationArgs | NumberFormat | None) -> NumberFormat | None:
    """Return what a server knows of a format, which leaves out how its scales were searched."""
    return None if arguments is None else NumberFormat(**arguments.model_dump(exclude={"observer"}))


def _scheme_name(weights: NumberFormat, inputs: NumberFormat | None) -> str | None:
    for row in SCHEMES.values():
        same_inputs = rounding(inputs) == rounding(preset_name_to_scheme(row.preset, []).input_activations)
        if same_inputs and rounding(weights) in [row.weights(size) for size in (0, *row.group_sizes)]:
            return row.name
    return None


def _common(values: list[Any]) -> Any:
    """Return the value that all share, or None if they differ."""
    return values[0] if len(set(values)) == 1 else None
