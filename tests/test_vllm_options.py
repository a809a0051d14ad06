import pytest

from shrinklab.errors import LabError
from shrinklab.models.families import FAMILIES
from shrinklab.serving import vllm_options

GRANITE = {
    "max_position_embeddings": 131072,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
INT4 = {"quantization_config": {"config_groups": {"group_0": {"weights": {"group_size": 128}}}}}
BLOCKS = {"quantization_config": {"config_groups": {"g": {"weights": {"block_structure": [128, 128]}}}}}
CACHE = {"kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor"}}
ROTATED = {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}}
FOLDED = {"transform_config": {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}}
T4, A10, L4, B200 = (7, 5), (8, 6), (8, 9), (10, 0)


@pytest.mark.parametrize(
    ("config", "gpus", "capability", "expected"),
    [
        (GRANITE, 1, L4, "--max-model-len=4096"),
        ({}, 0, None, "--max-model-len=4096"),
        (GRANITE | {"max_position_embeddings": 2048}, 1, None, "--max-model-len=2048"),
        ({"text_config": {"n_positions": 1024}}, 1, None, "--max-model-len=1024"),
        (GRANITE, 1, T4, "--max-model-len=4096 --dtype=float16"),
        (GRANITE | INT4, 2, None, "--max-model-len=4096 --tensor-parallel-size=2"),
        (GRANITE, 3, None, "--max-model-len=4096 --tensor-parallel-size=2"),
        (GRANITE | {"num_attention_heads": 9, "num_key_value_heads": 3}, 2, None, "--max-model-len=4096"),
        (GRANITE | INT4 | {"intermediate_size": 8960}, 4, None, "--max-model-len=4096 --tensor-parallel-size=2"),
        (GRANITE | BLOCKS | {"intermediate_size": 8960}, 4, None, "--max-model-len=4096 --tensor-parallel-size=2"),
        (GRANITE | {"quantization_config": CACHE}, 1, L4, "--max-model-len=4096 --kv-cache-dtype=fp8"),
        (GRANITE | {"quantization_config": ROTATED}, 2, L4, "--max-model-len=4096"),
    ],
)
def test_options_follow_the_model_and_the_cards(config, gpus, capability, expected):
    assert " ".join(vllm_options.options(config, gpus, capability)) == expected


@pytest.mark.parametrize(
    ("scheme", "capability", "release", "message"),
    [
        ("int4", T4, (0, 10), "vLLM 0.10 cannot .* 7.5. Use vLLM 0.13 or later, or .* 8.0 or above, or .* int8\\.$"),
        ("fp8", T4, (0, 15), "Use vLLM 0.16 or later, .* int8 or int4"),
        ("int8", B200, None, "vLLM cannot serve int8 .* 7.5 to below 10.0, or quantization_type int4 or fp8"),
        ("int4", (7, 0), (0, 10), "Use a GPU of capability 8.0 or above\\.$"),
        ("fp8-block", L4, (0, 10), "vLLM 0.10 cannot serve fp8-block .* Use vLLM 0.11 or later, or quantization_type"),
        ("fp8-block", A10, (0, 13), "Use vLLM 0.16 or later, or a GPU of capability 8.9 or above"),
        ("nvfp4", None, (0, 8), "vLLM 0.8 cannot serve nvfp4. Use vLLM 0.10 or later\\.$"),
    ],
)
def test_what_cannot_be_served_names_the_release_or_gpu_that_can(scheme, capability, release, message):
    with pytest.raises(LabError, match=message):
        vllm_options.require_servable(scheme, capability, release)


@pytest.mark.parametrize(
    "case",
    [
        ("int4", T4, (0, 13)),
        ("fp8", T4, (0, 16)),
        ("fp8", A10, (0, 8)),
        ("int8", T4, (0, 8)),
        ("int4", T4, None),
        ("int4", None, (0, 8)),
        ("custom", T4, (0, 8)),
    ],
)
def test_what_can_be_served_or_cannot_be_told_is_not_refused(case):
    vllm_options.require_servable(*case)


def integers(*widths):
    weights = [{"type": "int", "num_bits": bits, "strategy": "channel"} for bits in widths]
    return {"config_groups": {f"group_{n}": {"weights": each} for n, each in enumerate(weights)}}


@pytest.mark.parametrize(
    ("quantization", "refusing", "serving", "message"),
    [
        (integers(4, 8), (L4, (0, 10)), (L4, (0, 11)), "mixed formats"),
        (integers(8), (T4, (0, 10)), (T4, (0, 13)), "Use vLLM 0.13 or later"),
        (integers(3), (L4, (0, 18)), (L4, None), "widths other than 4 and 8 bits"),
        (CACHE, (T4, None), (A10, (0, 8)), "KV cache .* 8.0 or above, or no kv_cache"),
        (ROTATED, (None, (0, 10)), (None, (0, 13)), "online transforms. Use vLLM 0.11 or later"),
    ],
)
def test_a_custom_checkpoint_is_judged_by_its_config(quantization, refusing, serving, message):
    vllm_options.require_servable("custom", *serving, {"quantization_config": quantization})
    with pytest.raises(LabError, match=message):
        vllm_options.require_servable("custom", *refusing, {"quantization_config": quantization})


def test_a_transform_that_is_folded_into_the_weights_needs_nothing_of_vllm():
    vllm_options.require_servable("int4", L4, (0, 8), {"quantization_config": FOLDED})


def test_a_family_needs_the_release_that_first_loads_it():
    family = max(FAMILIES.values(), key=lambda each: each.vllm_since)
    vllm_options.require_servable("int4", L4, family.vllm_since, {"model_type": family.model_type})
    with pytest.raises(LabError, match=f"cannot serve a quantized {family.name}.* or later"):
        vllm_options.require_servable("int4", L4, (0, 8), {"model_type": family.model_type})
