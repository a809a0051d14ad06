"""Reading a recipe of the user's own into llmcompressor's modifiers, with no code run from it."""

import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from compressed_tensors.registry import standardize_lookup_name
from compressed_tensors.transform import TransformFactory
from llmcompressor.modifiers import Modifier
from llmcompressor.modifiers.quantization import QuantizationMixin
from llmcompressor.observers import Observer
from llmcompressor.recipe import Recipe
from pydantic import ValidationError

from shrinklab import compat
from shrinklab.config.recipe import RecipeConfig, read_recipe_text
from shrinklab.errors import LabError, first_line, nearest
from shrinklab.quantization import kv_cache
from shrinklab.quantization.matched.modifier import MatchedModifier
from shrinklab.records import JsonObject

SHAPE = "A recipe is nested as `quant_stage:`, `quant_modifiers:`, then a modifier such as `QuantizationModifier:`."
# Each modifier's module. llmcompressor's own table imports them all, and AutoRound's import patches transformers.
MODIFIERS = {
    "QuantizationModifier": "llmcompressor.modifiers.quantization",
    "GPTQModifier": "llmcompressor.modifiers.gptq",
    "AutoRoundModifier": "llmcompressor.modifiers.autoround",
    "QADModifier": "llmcompressor.modifiers.qad",
    "AWQModifier": "llmcompressor.modifiers.transform",
    "SmoothQuantModifier": "llmcompressor.modifiers.transform",
    "QuIPModifier": "llmcompressor.modifiers.transform",
    "SpinQuantModifier": "llmcompressor.modifiers.transform",
    "LogarithmicEqualizationModifier": "llmcompressor.modifiers.logarithmic_equalization",
    "MatchedModifier": MatchedModifier.__module__,
}


def read(config: RecipeConfig, copy: Path | None = None, ignore: list[str] | None = None) -> list[Any]:
    """Return fresh modifiers for the `recipe` setting, with `kv_cache` and these layers to ignore added to them."""
    path = copy or Path(str(config.recipe)).expanduser()
    try:
        modifiers = [_build(name, arguments) for name, arguments in _entries(_document(path))]
        if config.kv_cache and (found := quantizers(modifiers)) and not any(m.kv_cache_scheme for m in found):
            last = modifiers.index(found[-1])
            modifiers[last] = _with(found[-1], kv_cache_scheme=kv_cache.scheme())
        if ignore:
            modifiers = [_with(m, ignore=[*m.ignore, *ignore]) if quantizers([m]) else m for m in modifiers]
        require_sound(modifiers)
    except LabError as error:
        raise LabError(f"The recipe {config.recipe} cannot be used. {error}") from None
    return modifiers


def quantizers(modifiers: list[Any]) -> list[Any]:
    """List the modifiers that give layers a number format. The others only prepare the weights."""
    return [modifier for modifier in modifiers if isinstance(modifier, QuantizationMixin)]


def require_sound(modifiers: list[Any]) -> None:
    """Refuse modifiers that could not run on any model, or that name code to import."""
    if not quantizers(modifiers):
        raise LabError("It quantizes nothing. Add a QuantizationModifier or a GPTQModifier.")
    if len(modifiers) > 1 and any(isinstance(modifier, MatchedModifier) for modifier in modifiers):
        raise LabError("MatchedModifier runs alone. Remove the other modifiers, or use GPTQModifier.")
    try:
        Recipe(modifiers=modifiers)  # checks their order
        configs = [modifier.resolved_config for modifier in quantizers(modifiers)]
    except (ValueError, KeyError, NotImplementedError) as error:
        raise LabError(_explain(error)) from None
    # The libraries take a name of the form `file.py:Class` for a file to run.
    for config in configs:
        parts = [part for group in config.config_groups.values() for _, part in group]
        for part in (*parts, config.kv_cache_scheme):
            if observer := getattr(part, "observer", None):
                _require_registered("observer", observer, Observer)
    for modifier in modifiers:
        for scheme in getattr(getattr(modifier, "transform_config", None), "config_groups", {}).values():
            _require_registered("transform", scheme.type, TransformFactory)


def _require_registered(what: str, name: str, registry: Any) -> None:
    if standardize_lookup_name(name) not in (known := registry.registered_names()):
        raise LabError(f"There is no {what} '{name}'. Choose from {', '.join(sorted(known))}.")


def _document(path: Path) -> Any:
    text = read_recipe_text(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=lambda pairs: _require_once([k for k, _ in pairs]) or dict(pairs))
        _require_unique_keys(yaml.compose(text, yaml.SafeLoader))
        return compat.read_saved_recipe(path)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or first_line(error)
        where = f" at line {mark.line + 1}" if mark else ""
        raise LabError(f"It is not plain YAML or JSON{where}: {problem}. Correct the file.") from None


def _require_unique_keys(node: yaml.Node | None) -> None:
    if isinstance(node, yaml.MappingNode):
        _require_once([key.value for key, _ in node.value])
        for _, value in node.value:
            _require_unique_keys(value)


def _require_once(keys: list[Any]) -> Any:
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise LabError(f"`{repeated[0]}` is given twice in one place, and the first would be lost. Merge or move one.")


def _entries(document: Any) -> Iterator[tuple[str, JsonObject]]:
    """Yield each modifier's name and arguments. llmcompressor would silently skip a stage or group that is misnamed."""
    if not isinstance(document, dict):
        raise LabError(SHAPE)
    for stage, groups in document.items():
        if stage in ("version", "args", "metadata"):
            continue
        if not str(stage).rstrip("_0123456789").endswith("_stage") or not isinstance(groups, dict):
            raise LabError(f"`{stage}` is not a stage. {SHAPE}")
        for group, modifiers in groups.items():
            if group == "run_type":
                continue
            if not str(group).endswith("_modifiers") or not isinstance(modifiers, dict):
                raise LabError(f"`{group}` is not a group of modifiers. {SHAPE}")
            for name, arguments in modifiers.items():
                if not isinstance(arguments, dict | None):
                    raise LabError(f"{name} takes named arguments, such as `scheme: W4A16`.")
                yield str(name), arguments or {}


def _build(name: str, arguments: JsonObject) -> Modifier:
    if name not in MODIFIERS:
        if any(word in name for word in ("Prun", "Sparse", "Wanda", "REAP", "MoNE")):
            raise LabError(f"{name} removes weights, and the kit only quantizes them. Take it out.")
        closest = {each.lower(): each for each in MODIFIERS}[nearest(name, map(str.lower, MODIFIERS))]
        raise LabError(f"There is no modifier {name}. Did you mean {closest}?")
    try:
        return getattr(importlib.import_module(MODIFIERS[name]), name)(**arguments)
    except (ValueError, TypeError, KeyError, AttributeError, NotImplementedError) as error:
        raise LabError(f"{name}: {_explain(error)}") from None


def _with(modifier: Any, **changes: Any) -> Modifier:
    """Build a modifier anew with these changes. It resolves its arguments when it is made."""
    return type(modifier)(**{name: getattr(modifier, name) for name in modifier.model_fields_set} | changes)


def _explain(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"{first_line(error).rstrip('.')}. Correct the recipe."
    problem = error.errors()[0]
    cause = "there is no such argument" if problem["type"] == "extra_forbidden" else problem["msg"]
    where = f"{'.'.join(map(str, problem['loc']))}: " if problem["loc"] else ""
    return f"{where}{cause.removeprefix('Value error, ').rstrip('.')}. Correct the recipe."
