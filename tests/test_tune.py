import json
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time

import kit
import pod_environment
import pytest
import schemas
import servers
from kubeflow_katib_api.models import V1beta1Experiment

from shrinklab import download, quantize, tune
from shrinklab.api.tune import experiment_for, search_for
from shrinklab.config import sources
from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.openshift import katib
from shrinklab.openshift.pipeline import definition
from shrinklab.quantization.plan import make_plan
from shrinklab.records.tuning import Trial, completed, pareto_front
from shrinklab.report import plots_results
from shrinklab.runtime.kit import MATERIALS
from shrinklab.workflows import tune as workflow
from shrinklab.workflows import with_optuna
from shrinklab.workflows.search import Range, Search, default_point
from shrinklab.workflows.trial import Measurement

KATIB_PATTERNS = (r"([\w|-]+)\s*=\s*([+-]?\d*(\.\d+)?([Ee][+-]?\d+)?)", r"([\w|-]+)\s*=\s*((-?\d+)(\.\d+)?)")
METRICS = {"kl": 1.0, "mb": 1.0, "seconds": 1.0}
POINT = {
    "method": "gptq",
    "dampening_frac": "0.0123",
    "observer": "mse",
    "num_calibration_samples": "16",
    "group_size": "32",
}


@pytest.fixture
def int4(settings):
    return settings.replace(quantization_type="int4", max_trials=3)


def test_the_space_holds_only_sizes_within_the_budget(int4):
    base = download(int4)
    assert search_for(int4).space["group_size"] == ["64", "32"]
    assert search_for(int4.replace(max_size_ratio=1.001 * base.predicted_bytes["int4"] / base.bytes)).space[
        "group_size"
    ] == ["64"]
    with pytest.raises(LabError, match="Raise max_size_ratio"):
        search_for(int4.replace(max_size_ratio=0.1))


def test_hopeless_trials_are_pruned_and_failures_shown(tmp_path):
    search, ran = (
        Search({"kind": ["good", "bad", "broken"], "x": Range(1, 1.1)}, "kl", "minimize", (), "random", 8, 1, 5),
        [],
    )

    def measure(point):
        ran.append(point["kind"])
        return {"kl": point["x"] / (point["kind"] != "broken")}

    trials = with_optuna.run(
        search,
        tmp_path / "s.db",
        {"kind": "good", "x": 1},
        lambda p: {"kl": 9 if p["kind"] == "bad" else 1},
        measure,
        len,
    )
    assert {(t.parameters["kind"], t.state) for t in trials} == {
        ("good", "complete"),
        ("bad", "pruned"),
        ("broken", "failed"),
    }
    assert len(ran) == 8 and "bad" not in ran and all("division" in t.error for t in trials if t.state == "failed")


@pytest.mark.slow
def test_the_winner_is_a_settings_file_for_notebook_03_and_the_pipeline(int4):
    record = tune(int4)
    assert len(completed(record.trials)) == 3 and record.trials[0].parameters["method"] == "matched"
    winner = sources.load({"workspace": int4.workspace}, record.settings_file)
    assert quantize(winner).plan.method == record.winner["method"] == definition.arguments(winner)["method"]
    assert all(draw(record).as_png() for draw in (plots_results.parallel_coordinates, plots_results.trade_offs))
    assert tune(int4.replace(max_trials=1)).trials == record.trials


@pytest.mark.slow
def test_a_winner_that_is_the_default_is_called_no_better(int4):
    assert tune(int4.replace(max_trials=1)).finding.startswith("No better than the default")


def finding(winner, default):
    return workflow._finding(*(Measurement(sum(rows) / len(rows), 0, 0, rows) for rows in (winner, default)))


def test_a_winner_far_ahead_on_few_rows_is_not_called_no_better():
    assert re.match(r"Ahead of the default.* 2 of its rows.*About 6 held-out rows", finding([0.1, 0.17], [0.24, 0.3]))
    assert finding([0.1, 0.17, 0.2], [0.24, 0.3, 0.41]).startswith("Better than the default")
    assert finding([0.1], [0.2]).startswith("Ahead of the default")
    assert finding([0.3, 0.3], [0.2, 0.3]).startswith("No better than the default")


def test_a_search_that_could_confirm_nothing_is_refused_at_the_start(int4, tmp_path):
    (file := tmp_path / "one.jsonl").write_text(json.dumps({"text": " ".join(map(str, range(200)))}))
    with pytest.raises(LabError, match="at least 2 held-out rows"):
        tune(int4, heldout_data=file, search_runner="optuna")


def test_a_setting_that_the_method_ignores_is_not_searched(settings, tmp_path):
    search = search_for(settings.replace(max_trials=16, search_algorithm="random"))
    trials = with_optuna.run(search, tmp_path / "s.db", {"method": "matched"}, *[lambda _: METRICS] * 2, len)
    points = [trial.parameters for trial in trials]
    assert {point["method"] for point in points} == {"matched", "gptq", "awq", "rtn"}
    assert len({str(point) for point in points}) == len(points) == 16 and "group_size" not in search.space
    for point in points:
        assert ("observer" in point) == (point["method"] != "matched")
        assert ("dampening_frac" in point) == (point["method"] in ("matched", "gptq"))
        assert ("smoothing_strength" in point) == (point["method"] != "awq")
    plain = {"method": "rtn", "observer": "mse", "smoothing_strength": "auto"}
    assert search.effective(plain | {"dampening_frac": 0.1, "num_calibration_samples": "8"}) == plain


@pytest.mark.parametrize("name", SCHEMES)
def test_every_type_has_a_search_that_starts_from_its_default(settings, tiny, name):
    settings = settings.replace(
        model_id=tiny(hidden_size=128, intermediate_size=256, head_dim=64), quantization_type=name
    )
    search, source = search_for(settings), download(settings)
    plan = make_plan(settings.recipe, source)
    assert make_plan(settings.recipe.replace(**default_point(search, plan, 32)), source) == plan.replace(note="")


@pytest.mark.slow
def test_the_winner_keeps_the_cache_and_the_ignored_layers(int4):
    record = tune(int4, max_trials=2, kv_cache="fp8", ignore="model.layers.1.mlp.down_proj")
    assert len(completed(record.trials)) == 2
    winner = sources.load({"workspace": int4.workspace}, record.settings_file).recipe
    assert (winner.kv_cache, winner.ignore) == ("fp8", "model.layers.1.mlp.down_proj")


def test_a_recipe_file_is_not_searched(settings, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text("stage: {}")
    with pytest.raises(LabError, match="Leave recipe unset"):
        search_for(settings.replace(recipe=file))


def test_the_pareto_front():
    complete = Trial(name="t", state="complete", parameters={}, metrics={})
    trials = [complete.replace(metrics={"mb": mb, "kl": kl}) for mb, kl in ((2, 3), (1, 5), (3, 4), (1, 6))]
    assert pareto_front([*trials, complete.replace(state="failed")], "mb") == [trials[1], trials[0]]


@pytest.mark.slow
def test_a_search_resumes_after_a_kill(int4):
    command = [sys.executable, "-m", "shrinklab", "tune", *kit.flags(**int4.replace(max_trials=50).given())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        first = next(line for line in process.stderr if line.startswith("Trial 0"))
        time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    trials = tune(int4.replace(max_trials=4)).trials
    assert f"{trials[0].metrics['kl']:.4f}" in first and len(completed(trials)) >= 4


@pytest.mark.slow
def test_the_trial_command_runs_as_katib_would_run_it(int4, tmp_path):
    template = experiment_for(int4.replace(image="example.com/kit"), search_for(int4), "e")["spec"]["trialTemplate"]
    text = json.dumps(template["trialSpec"])
    for parameter in template["trialParameters"]:
        text = text.replace(f"${{trialParameters.{parameter['name']}}}", POINT[parameter["reference"]])
    (container,) = json.loads(text)["spec"]["template"]["spec"]["containers"]
    env = {item["name"]: item["value"] for item in container["env"]}
    assert max(map(len, env.values())) < 100 * 1024  # Linux refuses a variable of 128 KiB
    python = pod_environment.make(tmp_path / "pod", "trial")
    shell, flag, *words = container["command"]
    line = " ".join([*words, f"1>{tmp_path}/metrics.log 2>&1"])
    subprocess.run(
        [shell, flag, line], env=env | {"PATH": f"{python.parent}:{os.defpath}", "TMPDIR": str(tmp_path)}, check=True
    )
    for pattern in KATIB_PATTERNS:
        found = [
            (name, float(value)) for name, value, *_ in re.findall(pattern, (tmp_path / "metrics.log").read_text())
        ]
        assert [name for name, _ in found] == ["kl", "mb", "seconds"] and 0 < found[0][1] < 0.05


def test_a_trial_without_an_image_installs_the_wheel_first(int4):
    template = experiment_for(int4, search_for(int4), "e")["spec"]["trialTemplate"]["trialSpec"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    env = {item["name"]: item["value"].replace("$$", "$") for item in container["env"]} | {"PATH": os.defpath}
    line = container["command"][2].split(" --")[0].replace("&& ", "&& printf '%s\\0' ")
    words = subprocess.check_output(["sh", "-c", line], env=env, text=True).split("\0")
    assert words[:4] == definition.setup_of(int4).launcher("trial", reads_secret=False) and words[4:6] == [
        "python3",
        "-m",
    ]


def test_experiments_survive_katibs_typed_models(int4):
    search, side_lab = (
        search_for(int4),
        runpy.run_path(str(MATERIALS / "09" / "xgboost_experiments.py"))["experiments"](),
    )
    recipes = [experiment_for(int4.replace(accelerator_count=count), search, "e") for count in (0, 1)]
    pods = []
    for manifest in (*recipes, *side_lab.values()):
        assert V1beta1Experiment.from_dict(manifest).to_dict() == manifest
        schemas.check_manifest(job := manifest["spec"]["trialTemplate"]["trialSpec"])
        pods.append(job["spec"]["template"])
    assert [pod["spec"]["containers"][0]["resources"].get("limits") for pod in pods] == [
        None,
        {"nvidia.com/gpu": "1"},
        None,
        {"xilinx/aws-vu9p-f1": "1"},
    ]
    assert (
        pods[3]["metadata"]["labels"]["inaccel/fpga"] == "enabled"
        and "bitstream install" in pods[3]["metadata"]["annotations"]["inaccel/cli"]
    )
    assert set(pods[3]["spec"]["containers"][0]["args"]) - set(pods[2]["spec"]["containers"][0]["args"]) == {
        "--tree-method=fpga_exact"
    }


def test_create_follow_read_back_and_delete(int4, cluster, s3, monkeypatch):
    monkeypatch.setattr(katib, "POLL_SECONDS", 0.05)
    monkeypatch.setattr("shrinklab.api.tune.require_readable_by_pods", lambda settings: None)
    settings = int4.replace(namespace=cluster.namespace)
    with pytest.raises(LabError, match="kubectl label namespace"):
        tune(settings)
    servers.send(
        cluster,
        "PATCH",
        f"/api/v1/namespaces/{cluster.namespace}",
        {"metadata": {"labels": {katib.LABEL: "enabled"}}},
    )

    def controller():
        while not (found := cluster.find("experiments")):
            time.sleep(0.02)
        name = found[0]["metadata"]["name"]
        for index, (state, kl) in enumerate(
            (("Succeeded", "0.02"), ("Failed", "unavailable"), ("MetricsUnavailable", "unavailable"))
        ):
            status = {"conditions": [{"type": "Running", "status": "False"}, {"type": state, "status": "True"}]}
            status["observation"] = {"metrics": [{"name": metric, "latest": kl} for metric in ("kl", "mb", "seconds")]}
            spec = {"parameterAssignments": [{"name": key, "value": value} for key, value in POINT.items()]}
            servers.plant(
                cluster, "Trial", f"t{index}", {"katib.kubeflow.org/experiment": name}, spec=spec, status=status
            )
        servers.set_status(cluster, "experiments", name, {"conditions": [{"type": "Succeeded", "status": "True"}]})

    threading.Thread(target=controller, daemon=True).start()
    record = tune(settings)
    assert record.runner == "katib" and [trial.state for trial in record.trials] == [
        "complete",
        "failed",
        "failed",
    ]
    assert record.winner["dampening_frac"] == 0.0123 and not cluster.find("experiments")
    assert plots_results.parallel_coordinates(record).as_png()
    assert plots_results.experiments({"a": record.trials, "b": record.trials[1:]}, "kl", "minimize").as_png()
