"""The families in the other schemes, in older readers and on the simulated GPU, which also runs the newer schemes."""

import json

import pytest
from conftest import SMALL
from family_checks import WITH_A_ROW, WITHOUT_A_ROW, assert_loads_whole_and_close, stock_loadings
from rigs import on_gpu

from shrinklab import evaluate, quantize
from shrinklab.config.schemes import SCHEMES

pytestmark = pytest.mark.slow
EMPTY = 1000  # bytes: a few scalars outlive their use on the simulated device
GIVEN = SMALL | {"num_calibration_samples": 20, "eval_tasks": "none"}
LOOSE = {"max_kl": 1, "min_top1_agreement": 0, "max_perplexity_ratio": 2}  # a random model's tokens are all near ties
RUNS = [(family, scheme) for family in WITH_A_ROW + WITHOUT_A_ROW for scheme in ("int4", "fp8")]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
ON_A_GPU = {
    "L4 qwen3_moe int4": ("qwen3_moe", {}, {"quantization_type": "int4"}),
    "T4 granitemoehybrid int8": ("granitemoehybrid", {}, {}),
    "L4 qwen3_5_moe fp8": ("qwen3_5_moe", {}, {"quantization_type": "fp8"}),
    "L4 granitemoe, streams on the host": ("granitemoe", {}, {"quantization_type": "int4"}),
    "L4 gemma3 int8": ("gemma3", {}, {}),
    "T4 qwen2_5_vl int4": ("qwen2_5_vl", {}, {"quantization_type": "int4"}),
    "L4 mixtral gptq": ("mixtral", {}, {"method": "gptq"}),
    "L4 lfm2 gptq": ("lfm2", {}, {}),
    "L4 kv_cache": ("llama", {}, {"kv_cache": "fp8"}),
    **{
        f"L4 {name}": ("llama", WIDE, {"quantization_type": name})
        for name, row in SCHEMES.items()
        if "matched" not in row.methods
    },
}


@pytest.fixture(scope="module")
def loadings(tiny, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("families") / "workspace"
    made = [
        quantize(**GIVEN, workspace=workspace, model_id=tiny(f), quantization_type=s, output_path=f"{f}-{s}").path
        for f, s in RUNS
    ]
    loaded = stock_loadings([(tiny(family), path) for (family, _), path in zip(RUNS, made, strict=True)])
    return dict(zip(RUNS, zip(made, loaded, strict=True), strict=True))


@pytest.mark.parametrize(("family", "scheme"), RUNS)
def test_transformers_loads_each_scheme_close_to_its_base(loadings, family, scheme):
    assert_loads_whole_and_close(family, *loadings[family, scheme], max_kl=0.1 if scheme == "int4" else 0.03)


@pytest.fixture(scope="module")
def cases(tiny):
    return {
        case: GIVEN | LOOSE | settings | {"model_id": str(tiny(family, **shape))}
        for case, (family, shape, settings) in ON_A_GPU.items()
    }


@pytest.fixture(scope="module")
def jobs(cases, tmp_path_factory):
    placed = {case: given | {"workspace": str(tmp_path_factory.mktemp("gpu") / "w")} for case, given in cases.items()}
    return on_gpu.run("gpu_scenarios", "jobs", json.dumps(placed))


@pytest.mark.parametrize("case", ON_A_GPU)
def test_a_job_computes_on_the_gpu_leaves_it_empty_and_gives_the_cpus_results(jobs, cases, tmp_path, case):
    for stage in ("quantize", "evaluate"):
        counts = jobs[case][stage]
        assert counts["launches"] and not counts.get("emulated_products"), stage
        assert (counts.get("host_forwards", 0), counts.get("host_packs", 0)) == (0, 0) and counts["bytes"] < EMPTY, (
            stage
        )
    given = cases[case] | {"workspace": tmp_path / "w"}
    assert jobs[case]["bytes"] == quantize(**given).bytes
    # In 16 bits, rounding alone sends some tokens of a random model to other experts.
    assert jobs[case]["kl"] == pytest.approx(
        evaluate(**given).closeness.kl, rel=0.3, abs=0.004 if "moe" in case or "mixtral" in case else 1e-4
    )
