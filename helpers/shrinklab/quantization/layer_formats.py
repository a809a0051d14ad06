"""The format that a recipe gives each layer of a model, and whether a server can load the result."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import is_cached_attention_module
from compressed_tensors.utils import match_named_modules, match_targets
from torch import nn

from shrinklab.config import formats
from shrinklab.config.schemes import Feature
from shrinklab.errors import LabError, nearest
from shrinklab.quantization.contents import rounding
from shrinklab.quantization.own_recipes import quantizers
from shrinklab.quantization.plan import is_named
from shrinklab.records.model import NumberFormat

# Sibling layers that vLLM joins into one matrix. It also joins all the experts of a block.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("w1", "w3"),
)
ROTATED = {"v": "input", "u": "output", "R3": "k_cache", "R4": "input"}  # by QuIP's and SpinQuant's online rotations


@dataclass(frozen=True)
class LayerFormat:
    weights: NumberFormat
    inputs: NumberFormat | None
    packing: str  # compressed-tensors' name for how the codes are stored

    def stored_bytes(self, rows: int, columns: int, scale_bytes: int) -> int:
        stored = self.weights if "pack" in self.packing else self.weights.replace(num_bits=8)
        return stored.stored_bytes(rows, columns, scale_bytes)

    def __str__(self) -> str:
        def spelled(each: NumberFormat) -> str:
            unit = f"{each.strategy} of {each.group_size}" if each.group_size else each.strategy
            return f"{'' if each.symmetric else 'asymmetric '}{each.type}{each.num_bits} by {unit}"

        return f"{spelled(self.weights)} with {spelled(self.inputs) if self.inputs else '16-bit'} activations"


def named_layers(model: Any, names: list[str]) -> list[str]:
    """Return the Linear layers that the `ignore` setting means, and refuse an entry that means none."""
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for entry in names:
        if not any(is_named(layer, [entry]) for layer in linear):
            ending = nearest(entry.rpartition(".")[2].strip("*$"), {layer.rpartition(".")[2] for layer in linear})
            raise LabError(
                f"ignore names no Linear layer of this model with '{entry}'. Give a whole name, such as "
                f"{linear[0]}, or a pattern that matches from the start, such as re:.*{ending}$"
            )
    return [layer for layer in linear if is_named(layer, names)]


def assign(model: Any, modifiers: list[Any], protected: list[str]) -> dict[str, LayerFormat]:
    """Return the format of each layer that these modifiers quantize, and refuse what no server could load.

    `protected` names the layers that a server keeps in 16 bits, such as routers.
    """
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Embedding)}
    assigned: dict[str, LayerFormat] = {}
    by_target: dict[str, list[LayerFormat]] = defaultdict(list)
    for modifier in quantizers(modifiers):
        config = modifier.resolved_config
        own: dict[str, LayerFormat] = {}
        for label, group in config.config_groups.items():
            _require_patterns([*group.targets, *config.ignore])
            weights, inputs = rounding(group.weights), rounding(group.input_activations)
            matches = [name for name, _ in match_named_modules(model, group.targets, config.ignore)]
            if not weights:
                if inputs:
                    _require_cache(None if layers.keys() & matches else inputs, label)
            elif not layers.keys() & matches:
                raise LabError(
                    f"{label} of this recipe, for {', '.join(group.targets)}, is left with no layer of this model. "
                    f"Correct its targets, or ignore less. The layers have names such as {list(layers)[1]}."
                )
            else:
                packing = CompressionFormat(group.format or infer_module_format(nn.Linear, group)).value
                own |= dict.fromkeys(group.targets, LayerFormat(weights, inputs, packing))
                for target in group.targets:
                    by_target[target].append(own[target])
        for name, module in match_named_modules(model, own, config.ignore):
            if name in layers:
                assigned[name] = own[match_targets(name, module, own)[0]]
        if config.kv_cache_scheme:
            _require_cache(rounding(config.kv_cache_scheme), "kv_cache_scheme")
            _require_every_attention(model, modifier)
    if not assigned:
        raise LabError("This recipe quantizes no weights. Give it a `scheme`, such as W4A16 or FP8_DYNAMIC.")
    for name, layer_format in assigned.items():
        _require_servable(model, name, layer_format, by_target, protected)
    _require_fused_alike(list(layers), assigned)
    if _online_places(modifiers) - {"input", "output"}:
        raise LabError("vLLM cannot rotate queries and keys, as SpinQuant's R3 does. Take that rotation out.")
    return assigned


def _require_patterns(targets: list[str]) -> None:
    for target in (target for target in targets if target.startswith("re:")):
        try:
            re.compile(target[3:])
        except re.error as error:
            raise LabError(f"{target} is not a regular expression ({error.msg}). Correct the recipe.") from None


def _require_cache(cache: NumberFormat | None, label: str) -> None:
    if not (cache and formats.cache_has_kernel(cache)):
        raise LabError(
            f"No server can load {label} of this recipe. Without weights, vLLM rounds only attention and its KV cache, "
            "to symmetric 8-bit floats with stored scales by tensor or attn_head. Use that format."
        )


def _require_every_attention(model: Any, modifier: Any) -> None:
    """Refuse a cache whose scales llmcompressor would store for some layers without calibrating them."""
    cached = [name for name, module in model.named_modules() if is_cached_attention_module(module)]
    calibrated = {name for name, _ in match_named_modules(model, modifier.resolved_targets, modifier.ignore)}
    if missed := [name for name in cached or ["this model"] if name not in calibrated]:
        raise LabError(
            f"llmcompressor would not calibrate the KV cache of {missed[0]}. "
            "Make sure that `ignore` names only Linear layers, or leave the cache in 16 bits."
        )


def _require_servable(
    model: Any, name: str, found: LayerFormat, by_target: dict[str, list[LayerFormat]], protected: list[str]
) -> None:
    layer, weights = model.get_submodule(name), found.weights
    targets = match_targets(name, layer, by_target)
    by_name = [target for target in targets if is_named(name, [target])]  # these go before a class, such as Linear
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if layer is head or isinstance(layer, nn.Embedding):
        # vLLM's own head is no Linear, so only a name reaches it.
        loads = bool(by_name) if layer is head else weights.type == "int" and not found.inputs
        allowed = loads and head.weight is not embeddings.weight
    else:
        allowed = name not in protected
    if not allowed:
        raise LabError(f"This recipe quantizes {name}. Add it to `ignore`: vLLM cannot load it so.")
    if other := [each for target in by_name or targets for each in by_target[target] if each != found]:
        raise LabError(
            f"This recipe's targets give {name} two formats, {found} and {other[0]}, and a server could take either. "
            "Give each format targets of its own."
        )
    if not formats.has_kernel(weights, found.inputs):
        raise LabError(
            f"vLLM has no kernel for {found}, which this recipe gives {name}. Start from a preset, such as W4A16, "
            "W8A8 or FP8_DYNAMIC. Integer groups hold 32, 64 or 128 weights."
        )
    if not formats.reads_packing(weights, found.inputs, found.packing):
        raise LabError(
            f"vLLM cannot read {found} stored as {found.packing}, as this recipe stores {name}. Take `format` out of "
            "its group, or for integers of under 8 bits set it to pack-quantized."
        )
    rows, columns = shape(layer)
    height, width = weights.block_structure or (1, weights.group_size or 1)
    joined = any(name.rpartition(".")[2] in names[:-1] for names in FUSED)
    if columns % width or (joined and rows % height):
        raise LabError(
            f"{name} has {rows} by {columns} weights, which {'blocks' if height > 1 else 'groups'} of {width} do not "
            "divide. Choose a smaller group or another scheme, or add the layer to `ignore`."
        )


def shape(layer: Any) -> tuple[int, int]:
    """Return the rows and columns of a layer's weights, also once they are packed."""
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    return layer.out_features, layer.in_features


def _require_fused_alike(layers: list[str], assigned: dict[str, LayerFormat]) -> None:
    first: dict[object, str] = {}
    for name in layers:
        parent, _, last = name.rpartition(".")
        experts = re.match(r".*\.experts(?=\.\d+\.)", name)
        matrix = experts[0] if experts else next(((parent, names) for names in FUSED if last in names), name)
        if assigned.get(name) != assigned.get(other := first.setdefault(matrix, name)):
            raise LabError(
                f"vLLM joins {other} and {name} into one matrix, but this recipe makes one "
                f"{assigned.get(other, '16-bit')} and the other {assigned.get(name, '16-bit')}. "
                "Give them one format, or ignore them together."
            )


def transforms(modifiers: list[Any]) -> list[Any]:
    """List the modifiers that rotate a model's weights."""
    return [modifier for modifier in modifiers if hasattr(modifier, "transform_config")]


def _online_places(modifiers: list[Any]) -> set[str]:
    """Name the places where a server must rotate activations."""
    places = set()
    for modifier in transforms(modifiers):
        if config := modifier.transform_config:
            places |= {each["location"] for each in formats.online_transforms(config.model_dump())}
        else:
            places |= {ROTATED[name] for name in modifier.rotations if name in ROTATED}
    return places


def features(modifiers: list[Any], assigned: dict[str, LayerFormat]) -> list[Feature]:
    """List what the checkpoint of these modifiers will need of vLLM."""
    caches = [rounding(each.kv_cache_scheme) for each in quantizers(modifiers) if each.kv_cache_scheme]
    pairs = [(each.weights, each.inputs) for each in assigned.values()]
    return formats.features(pairs, caches[0] if caches else None, bool(_online_places(modifiers)))
