import pytest

from shrinklab.errors import LabError
from shrinklab.serving import vllm_options

GRANITE = {
    "max_position_embeddings": 131072,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
INT4 = {"quantization_config": {"config_groups": {"group_0": {"weights": {"group_size": 128}}}}}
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
