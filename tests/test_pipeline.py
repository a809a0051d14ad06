"""What the compiled pipeline holds."""

import json
import re

import pytest
import servers
from pipeline_yaml import STEPS, parse

from shrinklab.config.cluster import GKE_PREEMPTIBLE, ClusterConfig
from shrinklab.config.settings import Settings, names_in
from shrinklab.errors import LabError
from shrinklab.notebook import accelerators
from shrinklab.openshift import devices, nodes, requirements
from shrinklab.openshift.pipeline import definition
from shrinklab.openshift.placement import Placement
from shrinklab.openshift.pods import gpu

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


def test_a_default_that_go_would_read_as_a_number_is_quoted(tmp_path):
    path = definition.compile_to(tmp_path / "p.yaml", Settings.of(s3_prefix="1e3"))
    assert "defaultValue: '1e3'" in path.read_text() and parse(path).defaults["overwrite"] is False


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
