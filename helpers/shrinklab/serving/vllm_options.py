"""What vLLM needs of a model and a card, for a local server and for an InferenceService alike.

The options are spelled the same from vLLM 0.8 to 0.36.
"""

import math

from shrinklab.config import formats
from shrinklab.config.schemes import SCHEMES, Capability, Feature, Release, dotted
from shrinklab.errors import LabError
from shrinklab.models.families import FAMILIES
from shrinklab.records import JsonObject

CONTEXT = 4096  # tokens a request. vLLM's default is the model's whole context, whose KV cache may not fit the GPU
BFLOAT16_SINCE = (8, 0)
KERNEL_TILE = 16  # the 8-bit kernels need each GPU's share of a layer to be a multiple of this
# vLLM takes the smallest of these as the model's context.
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "model_max_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)


def options(model_config: JsonObject, gpus: int, capability: Capability | None, context: int = CONTEXT) -> list[str]:
    """Return options for a model with this config.json, on `gpus` cards of this compute capability, if it is known."""
    chosen = [f"--max-model-len={context_within(model_config, context)}"]
    if capability and capability < BFLOAT16_SINCE:
        chosen.append("--dtype=float16")
    if (model_config.get("quantization_config") or {}).get("kv_cache_scheme"):
        chosen.append("--kv-cache-dtype=fp8")  # older releases would leave the cache in 16 bits
    if (size := tensor_parallel_size(model_config, gpus)) > 1:
        chosen.append(f"--tensor-parallel-size={size}")
    return chosen


def context_within(model_config: JsonObject, tokens: int) -> int:
    """Return this many tokens, or the longest context that vLLM accepts for the model if that is less."""
    config = _text_config(model_config)
    return min([tokens, *(int(config[key]) for key in _CONTEXT_KEYS if config.get(key))])


def tensor_parallel_size(model_config: JsonObject, gpus: int) -> int:
    """Return the most GPUs, up to `gpus`, among which the model's heads and quantization groups divide evenly."""
    config = _text_config(model_config)
    quantization = model_config.get("quantization_config") or {}
    if formats.online_transforms(quantization.get("transform_config")):
        return 1  # vLLM cannot split these
    if not (heads := config.get("num_attention_heads")):
        return max(1, gpus)
    kv_heads = config.get("num_key_value_heads") or heads
    attention = heads * config["head_dim"] if config.get("head_dim") else config.get("hidden_size", 0)
    weights = [group.get("weights") or {} for group in quantization.get("config_groups", {}).values()]
    unit = math.lcm(*(each.get("group_size") or max(each.get("block_structure") or [KERNEL_TILE]) for each in weights))

    def divides(size: int) -> bool:
        whole_groups = all(width % (size * unit) == 0 for width in (attention, config.get("intermediate_size") or 0))
        return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0) and whole_groups

    return max(filter(divides, range(2, gpus + 1)), default=1)


def require_servable(
    quantization_type: str,
    capability: Capability | None,
    vllm_version: Release | None,
    model_config: JsonObject | None = None,
) -> None:
    """Refuse a checkpoint that this release of vLLM cannot serve on this NVIDIA GPU. What is not known is not refused.

    Its config.json tells of what the type does not, such as a KV cache, a transform or each format of a mixture.
    """
    scheme = SCHEMES.get(quantization_type)
    needed = [*([scheme] if scheme else []), *formats.features_of(model_config or {})]
    if family := FAMILIES.get((model_config or {}).get("model_type")):
        needed.append(formats.since(family.vllm_since, f"a quantized {family.name}"))
    for feature in needed:
        if not feature.nvidia_support(vllm_version) or (
            capability and feature.served_on(capability, vllm=vllm_version) == "no"
        ):
            raise LabError(_why_not_served(feature, capability, vllm_version))


def _why_not_served(feature: Feature, capability: Capability | None, vllm_version: Release | None) -> str:
    card = f" on a GPU of compute capability {dotted(capability)}" if capability else ""
    if vllm_version and (release := feature.first_release_on(capability or max(feature.nvidia))):
        problem = f"vLLM {dotted(vllm_version)} cannot serve {feature.name}{card}"
        remedies = [f"vLLM {dotted(release)} or later"]
    else:
        problem, remedies = f"vLLM cannot serve {feature.name}{card}", []
    if support := feature.nvidia_support(vllm_version):
        limit = next((f" to below {dotted(since)}" for since in sorted(support) if support[since] == "no"), " or above")
        remedies.append(f"a GPU of capability {dotted(min(support))}{limit}")
    if feature is formats.FP8_CACHE:
        remedies.append("no kv_cache")
    elif (
        capability
        and feature.name in SCHEMES
        and (others := [n for n, r in SCHEMES.items() if r.served_on(capability, vllm=vllm_version) != "no"])
    ):
        remedies.append(f"quantization_type {' or '.join(others)}")
    return f"{problem}. Use {', or '.join(remedies or ['a newer GPU and vLLM'])}."


def _text_config(model_config: JsonObject) -> JsonObject:
    return model_config.get("text_config") or model_config
