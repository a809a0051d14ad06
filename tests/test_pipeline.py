import json
import re
import subprocess
import sys
from types import SimpleNamespace

import kit
import pod_environment
import pytest
import servers
import yaml
from rigs import stand_ins

from shrinklab import quantize
from shrinklab.config.cluster import GKE_PREEMPTIBLE, ClusterConfig
from shrinklab.config.settings import Settings, names_in
from shrinklab.errors import LabError
from shrinklab.notebook import accelerators
from shrinklab.openshift import devices, kube, nodes, requirements
from shrinklab.openshift.pipeline import definition, local, submit
from shrinklab.openshift.placement import Placement
from shrinklab.openshift.pods import check, gpu
from shrinklab.runtime.kit import MATERIALS
from shrinklab.storage import folders
from shrinklab.storage.workspace import Workspace

STEPS = ("download", "quantize", "evaluate", "upload")
# Each was checked against the protos of OpenShift AI 2.20's backend, which refuses a field that it does not know.
FIELDS = set(
    """accelerator annotations args artifactType artifacts backoffDuration backoffFactor backoffMaxDuration
    cachingOptions command componentInputParameter componentRef components constant container count
    cpuRequest dag defaultValue dependentTasks deploymentSpec description effect env executorLabel executors
    image inputDefinitions inputs isOptional key kubernetes labels matchExpressions maxRetryCount
    memoryRequest mountPath name nodeAffinity nodeSelector nodeSelectorJson operator optional
    outputDefinitions outputParameterKey parameterType parameters pipelineInfo platforms podMetadata
    producerTask pvcMount pvcNameParameter resourceCount resourceCpuRequest resourceMemoryRequest
    resourceType resources retryPolicy root runtimeValue schemaTitle schemaVersion sdkVersion secretAsVolume
    secretName secretNameParameter strategy taskInfo taskOutputParameter tasks tolerationJson tolerations
    triggerPolicy type value values weight""".split()  # noqa: SIM905
)
FREE_KEYS = ("components", "executors", "tasks", "parameters", "artifacts", "labels", "annotations")


def fields(node, free=False):
    if isinstance(node, dict):
        return {
            name
            for key, value in node.items()
            for name in ({key} if not free else set()) | fields(value, not free and key in FREE_KEYS)
        }
    return {name for item in node for name in fields(item)} if isinstance(node, list) else set()


def parse(path):
    spec, platform = yaml.safe_load_all(path.read_text())
    graphs = [graph for graph in (spec["root"], *spec["components"].values()) if "dag" in graph]
    return SimpleNamespace(
        path=path,
        documents=[spec, platform],
        defaults={
            name: each["defaultValue"]
            for name, each in spec["root"].get("inputDefinitions", {}).get("parameters", {}).items()
        },
        containers={name[5:]: each["container"] for name, each in spec["deploymentSpec"]["executors"].items()},
        pods={
            name[5:]: each for name, each in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].items()
        },
        tasks={name: task for graph in graphs for name, task in graph["dag"]["tasks"].items()},
        graphs=graphs,
    )


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    subprocess.run([sys.executable, MATERIALS / "11" / "quantization_pipeline.py"], cwd=folder, check=True)
    return parse(folder / "quantization_pipeline.yaml")


def test_the_defaults_are_the_workshops_on_a_machine_with_no_gpu(compiled):
    expected = {
        "model_id": "ibm-granite/granite-3.2-2b-instruct",
        "output_path": "granite-int8-pipeline",
        "quantization_type": "int8",
    }
    expected |= {
        "pvc_size": "30Gi",
        "storage_class": "standard",
        "access_mode": "ReadWriteMany",
        "secret_name": "minio-models",
    }
    assert expected.items() <= compiled.defaults.items()
    assert set(names_in("recipe", "calibration", "evaluation", "verdict", "placement")) <= compiled.defaults.keys()


def test_the_yaml_holds_only_fields_that_2_20_knows(compiled):
    assert fields(compiled.documents) <= FIELDS


def test_the_volume_is_deleted_by_an_exit_handler_and_nothing_is_cached(compiled):
    assert compiled.tasks["deletepvc"]["triggerPolicy"] == {"strategy": "ALL_UPSTREAM_TASKS_COMPLETED"}
    assert compiled.tasks["createpvc"]["dependentTasks"] == ["check"]
    assert not [name for name, task in compiled.tasks.items() if task.get("cachingOptions")]


def test_only_two_steps_hold_a_gpu_and_all_follow_the_placement(compiled):
    assert [step for step in STEPS if "accelerator" in compiled.containers[step]["resources"]] == [
        "quantize",
        "evaluate",
    ]
    (inputs,) = [
        graph["inputDefinitions"]["parameters"] for graph in compiled.graphs if "quantize" in graph["dag"]["tasks"]
    ]
    assert inputs["count"]["parameterType"] == "STRING"
    for step in STEPS:
        pod, retries = compiled.pods[step], compiled.tasks[step]["retryPolicy"]
        assert {"nodeSelector", "tolerations", "pvcMount", "secretAsVolume"} <= pod.keys()
        assert set(re.findall(r'"componentInputParameter": "(.*?)"', json.dumps(pod))) <= inputs.keys()
        assert {"resourceCpuRequest", "resourceMemoryRequest"} <= compiled.containers[step]["resources"].keys()
        assert retries["maxRetryCount"] == 2 and retries["backoffMaxDuration"] == "86400s"


def test_each_step_carries_little_code_and_installs_only_its_own_pins(compiled):
    for step in ("check", *STEPS):
        command = compiled.containers[step]["command"]
        assert len("".join(command)) < 8 * 1024 and json.loads(command[3])["step"] == step
        install = " ".join(requirements.for_step(step))
        assert (" torch==" in install) == (step in ("quantize", "evaluate")) and "jupyter" not in install


def test_an_image_removes_the_install_and_an_index_reaches_pods(tmp_path):
    settings = Settings.of(image="example.com/kit:1", pip_index_url="https://example.com/simple")
    container = parse(definition.compile_to(tmp_path / "p.yaml", settings)).containers["quantize"]
    assert container["image"] == "example.com/kit:1" and "pip install" not in "".join(container["command"]).replace(
        "', '", " "
    )
    assert {"name": "PIP_INDEX_URL", "value": "https://example.com/simple"} in container["env"]


def test_2_19_gets_constants(tmp_path):
    settings = Settings.of(
        openshift_ai="2.19", secret_name="Minio - models", node_selector="pool=a", accelerator_count=2
    )
    old = parse(definition.compile_to(tmp_path / "p.yaml", settings))
    assert not {name for name in fields(old.documents) if name.endswith("Json") or name.endswith("NameParameter")}
    pod = old.pods["quantize"]
    assert pod["secretAsVolume"][0]["secretName"] == "minio-models" and pod["nodeSelector"] == {"labels": {"pool": "a"}}
    assert old.containers["quantize"]["resources"]["accelerator"]["count"] == "2" and "secret_name" not in old.defaults


def test_each_placement_reaches_the_platform_spec(tmp_path):
    def placed(**given):
        return Placement.of(Settings.of(**{"accelerator_count": 1, **given}).placement)

    placements = {
        "t4": placed(node_selector="cloud.google.com/gke-accelerator=nvidia-tesla-t4"),
        "l4": placed(node_selector="cloud.google.com/gke-accelerator=nvidia-l4", tolerations="team=a:NoExecute"),
        "hard": placed(spot="require"),
        "soft": placed(spot="prefer", spot_label=GKE_PREEMPTIBLE),
        "amd": placed(accelerator_type="amd.com/gpu"),
        "tpu": placed(accelerator_type="google.com/tpu", accelerator_count=4, node_selector=accelerators.TPU_V5E),
        "fpga": placed(accelerator_type="xilinx/aws-vu9p-f1"),
    }
    smoke = parse(
        definition.write(
            definition.smoke_check(definition.setup_of(Settings.of()), placements), tmp_path / "s.yaml", ClusterConfig()
        )
    )
    keys = {task["taskInfo"]["name"]: name for name, task in smoke.tasks.items()}
    pods = {name: smoke.pods[key] for name, key in keys.items()}
    asked = {name: smoke.containers[key]["resources"]["accelerator"] for name, key in keys.items()}
    assert {name: (each["resourceType"], each["resourceCount"]) for name, each in asked.items()} == {
        **dict.fromkeys(("t4", "l4", "hard", "soft"), ("nvidia.com/gpu", "1")),
        "amd": ("amd.com/gpu", "1"), "tpu": ("google.com/tpu", "4"), "fpga": ("xilinx/aws-vu9p-f1", "1"),
    }  # fmt: skip
    for name, pod in pods.items():
        assert {"key": asked[name]["resourceType"], "operator": "Exists", "effect": "NoSchedule"} in pod["tolerations"]
    assert [pods[n]["nodeSelector"]["labels"]["cloud.google.com/gke-accelerator"] for n in ("t4", "l4")] == [
        "nvidia-tesla-t4",
        "nvidia-l4",
    ]
    assert {"key": "team", "operator": "Equal", "value": "a", "effect": "NoExecute"} in pods["l4"]["tolerations"]
    assert pods["hard"]["nodeSelector"]["labels"] == {"cloud.google.com/gke-spot": "true"}
    assert "nodeSelector" not in pods["soft"] and "preemptible" in [each["key"] for each in pods["soft"]["tolerations"]]
    assert pods["soft"]["nodeAffinity"][0]["matchExpressions"][0]["key"] == "cloud.google.com/gke-preemptible"
    assert (
        len(pods["tpu"]["nodeSelector"]["labels"]) == 2
        and pods["fpga"]["podMetadata"]["labels"]["inaccel/fpga"] == "enabled"
    )
    assert fields(smoke.documents) <= FIELDS


def test_a_step_looks_for_the_device_that_it_asked_for(tmp_path, settings):
    (tmp_path / "accel0").touch()
    assert devices.require_devices("google.com/tpu", 1, tmp_path) == [str(tmp_path / "accel0")]
    with pytest.raises(LabError, match="asked for 2 x google.com/tpu and has 1"):
        devices.require_devices("google.com/tpu", 2, tmp_path)
    with pytest.raises(LabError, match="asked for 16 x nvidia.com/gpu"):
        gpu.require(settings.replace(accelerator_count=16).placement)


def test_nodes_are_listed_from_a_real_api_server(cluster, kubeconfigs, monkeypatch):
    for node in accelerators.example_nodes():
        servers.plant(cluster, "Node", node["metadata"]["name"], **node)
    offers, source = accelerators.offers_or_example("")
    assert source == "This cluster's nodes" and {(o.node, o.count, o.spot) for o in offers} >= {
        ("tpu", 4, False),
        ("l4-spot", 1, True),
    }
    obstacles = {
        offer.node: nodes.obstacle(Placement.of(Settings.of(profile="workshop").placement), offer) for offer in offers
    }
    assert [node for node, why in obstacles.items() if not why] == ["l4", "t4"] and obstacles[
        "cpu"
    ] == "Insufficient nvidia.com/gpu"
    monkeypatch.setenv("KUBECONFIG", str(kubeconfigs[1]))
    assert "Made-up nodes. The cluster refuses" in accelerators.offers_or_example("")[1]


@pytest.fixture
def first_step(cluster, s3, settings, monkeypatch):
    """The check step, reading its Secrets from a real API server."""
    servers.plant(cluster, "Secret", "aws-connection-my-models", stringData=s3.variables())
    servers.plant(cluster, "Secret", "hub", stringData={"HF_TOKEN": "hf_example"})
    monkeypatch.setattr(kube, "Cluster", lambda: cluster)
    monkeypatch.setenv("HF_TOKEN", "")
    given = definition.arguments(settings) | {"secret_name": "My - Models", "output_path": check.DEFAULT_OUTPUT}
    return lambda **changes: check.run(given | changes)


def test_the_first_step_resolves_names(first_step):
    resolved = first_step(
        quantization_type="int4", access_mode="ReadWriteOnce", accelerator_count=1.0, hf_token_secret="hub"
    )
    assert (resolved["secret"], resolved["count"], resolved["selector"]) == ("aws-connection-my-models", "1", {})
    assert resolved["volume_selector"] == {"nvidia.com/gpu.present": "true"}
    assert json.loads(resolved["settings"])["output_path"] == "tiny-int4-pipeline" and "hf_example" not in json.dumps(
        resolved
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "gtpq"}, "Did you mean 'gptq'"),
        ({"secret_name": "other"}, "no Secret or connection 'other'"),
        ({"secret_name": "hub"}, "not an S3 connection"),
        ({"calibration_data": "owner/absent"}, "Hub data set owner/absent"),
        ({"eval_tasks": "gsm8k"}, "data of the task gsm8k"),
        ({"model_id": "s3://absent/model"}, "no bucket 'absent'"),
        ({"accelerator_type": "google.com/tpu", "accelerator_count": 4}, "only GPUs and CPUs"),
    ],
)
def test_the_first_step_refuses_what_would_fail_later(first_step, change, message):
    with pytest.raises(LabError, match=message):
        first_step(**change)


@pytest.fixture
def pipeline_server(monkeypatch):
    monkeypatch.setattr(submit, "POLL_SECONDS", 0)
    with stand_ins.pipeline_server() as state:
        yield state


def test_submit_uploads_a_version_starts_it_and_follows_it(pipeline_server, cluster, compiled, s3, tmp_path, capsys):
    default = {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    servers.plant(cluster, "StorageClass", "gp3", metadata=default, provisioner="example.com/disk")
    servers.plant(cluster, "Pod", "waiting", {"pipeline/runid": "r1"}, spec=servers.POD, status=servers.UNSCHEDULABLE)
    settings = Settings.of(
        profile="workshop",
        workspace=tmp_path / "w",
        namespace=cluster.namespace,
        pipeline_url=pipeline_server.url,
        max_kl=0.5,
    )
    assert submit.submit(settings, compiled=compiled.path).state == "SUCCEEDED"
    sent = pipeline_server.runs[0].runtime_config.parameters
    assert sent == compiled.defaults | {"max_kl": "0.5", "storage_class": "gp3", "access_mode": "ReadWriteOnce"}
    assert pipeline_server.tokens == {f"Bearer {cluster.token}"}
    shown = capsys.readouterr()
    assert "quantize: RUNNING" in shown.out + shown.err and "stop a workbench" in shown.out + shown.err
    pipeline_server.states = ["FAILED"]
    with pytest.raises(LabError, match="ended as FAILED"):
        submit.submit(settings, compiled=compiled.path)
    assert (len(pipeline_server.pipelines), pipeline_server.runs[1].pipeline_version_reference.pipeline_version_id) == (
        1,
        "v2",
    )


def test_auto_means_the_same_in_a_pod_as_here(first_step):
    resolved = Settings.of(**json.loads(first_step(num_fewshot="auto", eval_limit="")["settings"]))
    assert (resolved.evaluation.num_fewshot, resolved.evaluation.eval_limit) == (None, 250)


def test_submit_refuses_files_that_pods_cannot_read(settings):
    with pytest.raises(LabError, match="Pods cannot read"):
        submit.submit(settings)


def run_locally(path, arguments, settings):
    return local.run(path, arguments, settings.storage, Workspace(settings.workspace))


def edited(compiled, path, edit):
    spec, platform = yaml.safe_load_all(compiled.path.read_text())
    for name, executor in spec["deploymentSpec"]["executors"].items():
        if "command" in executor["container"]:
            edit(name[5:], executor["container"]["command"])
    path.write_text(yaml.safe_dump_all([spec, platform]))
    return path


@pytest.mark.slow
def test_in_clean_environments_the_compiled_yaml_stores_the_same_weights(compiled, settings, s3, tmp_path):
    def own_python(step, command):
        python = pod_environment.make(tmp_path / step, step)
        assert subprocess.run([python, "-c", "import jupyterlab"], capture_output=True).returncode == 1
        script = command.index("sh") + 2
        command[script] = command[script].replace("python3", f"env -u PYTHONPATH {python}")

    run_locally(edited(compiled, tmp_path / "clean.yaml", own_python), definition.arguments(settings), settings)
    stored = folders.require_complete(s3, "tiny-int8-pipeline").files
    assert stored["model.safetensors"].sha256 == quantize(settings).files["model.safetensors"]
    run = settings.workspace / "runs" / "pipeline"
    outputs = "".join(path.read_text() for path in run.rglob("*") if path.is_file())
    assert not (run / "volume").exists() and s3.secret_key not in outputs
    assert all(
        sign in outputs
        for sign in ("verdict_passed", "quantized_mb", "shrinklab_quiz_acc", "Verdict on tiny-int8-pipeline: pass")
    )


@pytest.mark.slow
@pytest.mark.parametrize("broken", STEPS)
def test_a_failure_in_any_step_fails_the_run_and_deletes_the_volume(compiled, settings, s3, tmp_path, broken):
    def inject(step, command):
        if step == broken:
            command[-1] += f"\nimport shrinklab.api.{step} as stage\nstage.{step} = lambda settings: 1 / 0\n"

    quick = settings.replace(method="rtn", eval_tasks="none", min_top1_agreement=0)
    with pytest.raises(LabError, match="ZeroDivisionError"):
        run_locally(edited(compiled, tmp_path / "broken.yaml", inject), definition.arguments(quick), quick)
    log = (Workspace(settings.workspace).root / "runs" / "pipeline" / "run.log").read_text()
    assert log.count("ZeroDivisionError: division") == 3 and "createpvc" in log
    assert not (settings.workspace / "runs" / "pipeline" / "volume").exists() and not s3.objects("tiny-int8-pipeline")


@pytest.mark.slow
def test_a_failing_verdict_fails_the_run_and_keeps_the_model(settings, s3):
    given = settings.replace(method="rtn", eval_tasks="none", max_kl=1e-9).given()
    result = kit.command("submit", "--local", *kit.flags(**given), check=False)
    assert result.returncode == 1 and "max_kl 1e-09" in result.stderr
    assert folders.require_complete(s3, "rejected/tiny-int8-pipeline") and not s3.objects("tiny-int8-pipeline")


@pytest.mark.slow
def test_the_smoke_check_fails_without_its_device(settings, s3, tmp_path):
    def run(placement):
        return run_locally(
            definition.write(
                definition.smoke_check(definition.setup_of(settings), {"it": placement}),
                tmp_path / "s.yaml",
                settings.cluster,
            ),
            {},
            settings,
        )

    assert run(Placement()).state == "SUCCEEDED"
    with pytest.raises(LabError, match="asked for 4 x google.com/tpu and has 0"):
        run(Placement("google.com/tpu", 4))
