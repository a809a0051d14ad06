"""What follows from a checkpoint's number formats, whichever recipe made it: its default limits, and what serves it."""

from shrinklab import compat
from shrinklab.config.schemes import CUSTOM, SCHEMES, Feature, Release, Scheme
from shrinklab.records import JsonObject
from shrinklab.records.evaluation import Limits
from shrinklab.records.model import Contents, LayerGroup, NumberFormat, Plan

Layers = list[tuple[NumberFormat, NumberFormat | None]]  # the formats of weights and inputs
_ANY_GPU = {(0, 0): "yes"}


def since(release: Release, name: str) -> Feature:
    """Describe something that vLLM serves on any GPU, from this release on."""
    return Feature(name=name, nvidia=_ANY_GPU, nvidia_before={release: {}}, amd=_ANY_GPU)


FP8_CACHE = Feature(name="an fp8 KV cache", nvidia={(8, 0): "yes"}, amd=_ANY_GPU)
SCALES_BY_HEAD = since((0, 17), "cache scales for each head")
MIXED = since((0, 11), "mixed formats")
ONLINE_TRANSFORMS = since((0, 11), "online transforms")
ODD_WIDTHS = since((0, 23), "widths other than 4 and 8 bits")
CACHE_KL = 0.02  # what an fp8 KV cache may add: about three times what it does on a 135M model
INT_GROUPS = (None, *SCHEMES["int4"].group_sizes)


def limits_for(plan: Plan, contents: Contents | None) -> Limits:
    """Return the verdict's default limits. A checkpoint of several formats is held to those of its coarsest."""
    if plan.quantization_type != CUSTOM:
        limits = SCHEMES[plan.quantization_type].limits
    else:
        rows = [_as_coarse(group) for group in (contents.groups if contents else []) if group.weights]
        limits = max((row.limits for row in rows or [SCHEMES["fp8"]]), key=lambda each: each.max_kl)
    return limits.replace(max_kl=round(limits.max_kl + CACHE_KL, 4)) if plan.kv_cache else limits


def _as_coarse(group: LayerGroup) -> Scheme:
    """Return a group's own row, or else one of its widths. Nothing narrower than 4 bits gets wider limits."""
    if group.quantization_type:
        return SCHEMES[group.quantization_type]
    if group.input_activations and group.input_activations.num_bits < 8:
        return SCHEMES["nvfp4"]
    return SCHEMES["int4" if group.weights and group.weights.num_bits < 8 else "int8"]


def has_kernel(weights: NumberFormat, inputs: NumberFormat | None) -> bool:
    """Tell whether the newest vLLM has a kernel, on some GPU, for a Linear layer of these formats."""
    if weights.dynamic:
        return False
    if weights.type == "float":
        return weights.symmetric and _has_float_kernel(weights, inputs)
    in_rows = weights.strategy in ("channel", "group") and weights.group_size in INT_GROUPS
    if not inputs:
        return in_rows and 2 <= weights.num_bits <= 8
    if inputs.type == "float":
        found = (weights.num_bits, weights.group_size, inputs.num_bits, inputs.strategy)
        return found == (4, 128, 8, "token") and weights.symmetric and inputs.symmetric
    if weights.num_bits == inputs.num_bits == 8 and weights.strategy in ("tensor", "channel"):
        return weights.symmetric and inputs.strategy == ("token" if inputs.dynamic else "tensor")
    by_token = bool(inputs.dynamic) and inputs.symmetric and inputs.strategy in ("token", "group")
    return in_rows and by_token and inputs.num_bits in (4, 8) and 2 <= weights.num_bits < 8


def _has_float_kernel(weights: NumberFormat, inputs: NumberFormat | None) -> bool:
    if inputs and inputs.type != "float":
        return False
    shape = (weights.num_bits, weights.strategy, weights.group_size)
    if weights.strategy == "tensor_group":
        return shape == (4, "tensor_group", 16) and (not inputs or inputs.strategy == "tensor_group")
    if weights.strategy == "group":  # the MX formats
        return weights.group_size == 32 and (not inputs or bool(inputs.dynamic))
    scaled = not inputs or (inputs.num_bits == 8 and (bool(inputs.dynamic) or inputs.strategy == "tensor"))
    return weights.num_bits == 8 and scaled and weights.block_structure in (None, [128, 128])


def reads_packing(weights: NumberFormat, inputs: NumberFormat | None, packing: str) -> bool:
    """Tell whether the kernel for these formats reads codes that are stored in this way."""
    if weights.type == "float":
        return packing != "dense" and packing not in ("int-quantized", "pack-quantized")
    if packing == "pack-quantized":
        return not inputs or weights.num_bits < 8
    return packing == "int-quantized" and inputs is not None and inputs.num_bits == 8 and weights.num_bits in (4, 8)


def cache_has_kernel(cache: NumberFormat) -> bool:
    stored = cache.symmetric and not cache.dynamic and cache.strategy in ("tensor", "attn_head")
    return (cache.type, cache.num_bits) == ("float", 8) and stored


def online_transforms(transform_config: JsonObject | None) -> list[JsonObject]:
    """List the transforms that a server must compute, since they are not folded into the weights."""
    groups = (transform_config or {}).get("config_groups", {}).values()
    return [each for group in groups for each in group["apply"] if not each["location"].startswith("weight_")]


def features(layers: Layers, cache: NumberFormat | None, has_online_transforms: bool) -> list[Feature]:
    """List what a checkpoint needs of vLLM, as far as the tables tell."""
    packings = {(weights.type, weights.num_bits, bool(inputs)) for weights, inputs in layers}
    needed = [
        *(_served_as(weights, bool(inputs)) for weights, inputs in layers),
        MIXED if len(packings) > 1 else None,
        ONLINE_TRANSFORMS if has_online_transforms else None,
        FP8_CACHE if cache else None,
        SCALES_BY_HEAD if cache and cache.strategy == "attn_head" else None,
    ]
    return list({feature.name: feature for feature in needed if feature}.values())


def features_of(model_config: JsonObject) -> list[Feature]:
    """List the same from a checkpoint's config.json."""
    config = model_config.get("quantization_config") or {}

    def parsed(stored: JsonObject | None) -> NumberFormat | None:
        return NumberFormat(**stored) if stored else None

    named = config.get("config_groups", {}).items()
    groups = [group for name, group in named if group.get("weights") and name != compat.READER_HINT]
    layers = [(NumberFormat(**group["weights"]), parsed(group.get("input_activations"))) for group in groups]
    return features(
        layers, parsed(config.get("kv_cache_scheme")), bool(online_transforms(config.get("transform_config")))
    )


def _served_as(weights: NumberFormat, rounds_inputs: bool) -> Feature | None:
    """Return the row whose kernels serve these formats."""
    if weights.num_bits not in (4, 8):
        return ODD_WIDTHS
    if weights.type == "int":
        return SCHEMES["int4"] if not rounds_inputs else SCHEMES["int8"] if weights.num_bits == 8 else None
    found = (weights.type, weights.num_bits, "channel" if weights.strategy == "tensor" else weights.strategy)
    rows = [row for row in SCHEMES.values() if (row.number_type, row.bits, row.strategy) == found]
    return min(rows, key=lambda row: bool(row.activation_bits) != rounds_inputs, default=None)
