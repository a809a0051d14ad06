"""The stages and lessons on the simulated GPU. Two subprocesses do the work, and the tests read their results."""

import json

import pytest
from conftest import SMALL
from rigs import on_gpu

import shrinklab

pytestmark = pytest.mark.slow
JOBS = ["L4 int8 matched", "T4 int4 matched", "L4 fp8 rtn", "T4 int4 gptq"]
EMPTY = 1000  # bytes: a few scalars outlive their use on the simulated device
MAIN_JOB = ["00", "01", "03", "04", "05", "11"]


@pytest.fixture(scope="module")
def given(tiny):
    return SMALL | {"model_id": str(tiny("granite", num_hidden_layers=3)), "num_calibration_samples": 20}


@pytest.fixture(scope="module")
def stages(given, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("gpu") / "workspace"
    return on_gpu.run("gpu_scenarios", "stages", json.dumps(given | {"workspace": str(workspace)}))


@pytest.fixture(scope="module")
def lessons(given, tmp_path_factory):
    changes = {"workspace": str(tmp_path_factory.mktemp("gpu") / "workspace"), "max_trials": 1}
    return on_gpu.run("gpu_scenarios", "notebooks", json.dumps(given | changes), *MAIN_JOB, "02", "09")


@pytest.mark.parametrize("case", JOBS)
def test_a_job_gives_the_cpus_results_within_rounding(stages, given, tmp_path, case):
    card, scheme, method = case.split()
    settings = shrinklab.Settings.of(**given, workspace=tmp_path / "w", quantization_type=scheme, method=method)
    assert stages[case]["device"] == f"Simulated {card}" and stages[case]["bytes"] == shrinklab.quantize(settings).bytes
    kl = shrinklab.evaluate(settings, eval_tasks="none").closeness.kl
    assert stages[case]["kl"] == pytest.approx(kl, rel=0.15, abs=2e-5)


@pytest.mark.parametrize("case", JOBS)
@pytest.mark.parametrize("stage", ["quantize", "evaluate"])
def test_forward_passes_and_packing_are_on_the_gpu_which_is_left_empty(stages, case, stage):
    counts = stages[case][stage]
    assert counts["launches"] and not counts.get("emulated_products")
    assert (counts.get("host_forwards", 0), counts.get("host_packs", 0)) == (0, 0) and counts["bytes"] < EMPTY


@pytest.mark.parametrize("case", JOBS)
def test_evaluation_copies_each_weight_once(stages, case):
    counts = stages[case]["load"]
    assert counts["bytes_in"] == pytest.approx(stages[case]["bytes"], rel=0.02) and counts.get("bytes_out", 0) < 1000


def test_streams_that_do_not_fit_stay_on_the_host_and_give_the_same_weights(stages):
    roomy, tight = stages["streams"]["peaks"]
    assert tight < roomy and stages["streams"]["same_weights"]


def test_a_full_gpu_gives_a_plain_message_frees_its_memory_and_keeps_the_old_checkpoint(stages):
    result = stages["streams"]
    assert "the GPU ran out of memory" in result["message"] and result["held"] < EMPTY and result["kept"]


def test_batches_that_do_not_fit_are_made_smaller_and_give_the_same_results(stages):
    answers, scores = stages["batches"]["generate_until"], stages["batches"]["loglikelihood"]
    assert answers["refusals"] and answers["parts"] == answers["whole"]
    assert scores["refusals"] and [s for s, _ in scores["parts"]] == pytest.approx([s for s, _ in scores["whole"]])


def test_the_check_tells_full_speed_from_smaller_batches_and_from_no_room(stages):
    roomy, tight, full = stages["memory"].values()
    assert roomy["passed"] and "smaller batches" not in roomy["detail"]
    assert tight["passed"] and "smaller batches" in tight["detail"]
    assert full["blocking"] and "4.0 GB free on the GPU" in full["detail"]


@pytest.mark.parametrize("number", [*MAIN_JOB, "02", "09"])
def test_a_notebook_computes_on_the_gpu_and_leaves_it_empty(lessons, number):
    counts = lessons[number]
    assert bool(counts.get("launches")) == (number in ("02", "03", "04", "09"))
    assert (counts.get("host_forwards", 0), counts.get("host_packs", 0)) == (0, 0) and counts["bytes"] < EMPTY


def test_notebooks_02_and_09_give_the_cpus_results_within_rounding(lessons, given, tmp_path):
    from shrinklab.notebook.sample_layer import SampleLayer

    settings = shrinklab.Settings.of(**given, workspace=tmp_path / "w", max_trials=1)
    assert lessons["drift"] == pytest.approx(SampleLayer(settings).drift("matched"), rel=0.15)
    trials = shrinklab.tune(settings, quantization_type="int4").model_dump(mode="json")["trials"]
    assert lessons["trials"][0]["metrics"]["kl"] == pytest.approx(trials[0]["metrics"]["kl"], rel=0.15)
