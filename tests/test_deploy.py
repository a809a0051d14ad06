import json
import threading
import time

import pytest
import schemas
import servers

from shrinklab import deploy, undeploy, upload
from shrinklab.api.deploy import service_name, stored_model
from shrinklab.api.names import named
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift import kserve, kserve_manifests, kube, locust_pods, waits
from shrinklab.storage import download_check, folders

READY = {"conditions": [{"type": "Ready", "status": "True"}], "address": {"url": "https://tiny.example.svc:8443"}}


def test_manifests_pass_a_strict_field_check():
    settings = Settings.of(profile="workshop", spot="prefer", node_selector="a=b", max_replicas=3)
    manifests = kserve_manifests.manifests(
        "m", "team/m", "secret", settings.serving, settings.placement, files={"a": "0"}
    )
    for manifest in (
        *manifests,
        *kserve_manifests.custom_manifests("qa", "image", settings.serving, int8=True),
        *locust_pods.manifests(2),
    ):
        schemas.check_manifest(manifest)
    predictor = manifests[-1]["spec"]["predictor"]
    assert predictor["model"]["storage"] == {"key": "secret", "path": "team/m/"} and predictor["maxReplicas"] == 3
    assert predictor["model"]["resources"]["limits"]["nvidia.com/gpu"] == "1" and "affinity" in predictor
    predictor["maxReplica"] = 1
    with pytest.raises(AssertionError, match="no field maxReplica"):
        schemas.check_manifest(manifests[-1])


def test_a_services_host_name_fits_a_dns_label():
    namespace = "a-long-project-name-of-an-attendee-0042"
    names = {
        kserve_manifests.service_name(f"granite-3-2-2b-instruct-{scheme}", namespace) for scheme in ("int4", "int8")
    }
    assert len(names) == 2 and all(len(f"{name}-predictor-{namespace}") <= 63 for name in names)
    assert kserve_manifests.service_name("granite-int8", namespace) == "granite-int8"
    with pytest.raises(LabError, match="too long"):
        kserve_manifests.service_name("m", "p" * 45)


@pytest.fixture
def deployable(evaluated, s3, cluster, monkeypatch):
    monkeypatch.setattr(waits, "POLL_SECONDS", 0.05)
    servers.plant(cluster, "Secret", "minio-models", stringData=s3.variables())
    return evaluated.replace(namespace=cluster.namespace, accelerator_count=1)


def test_create_wait_shift_and_delete(deployable, cluster, s3):
    settings = deployable.replace(deployment_mode="Serverless")
    upload(settings)
    servers.plant(cluster, "Namespace", "redhat-ods-applications")
    container = {"name": "kserve-container", "image": "example.com/their-vllm", "command": ["python", "-m", "theirs"]}
    template = [kube.manifest("ServingRuntime", "theirs", spec={"containers": [container]})]
    servers.plant(cluster.within("redhat-ods-applications"), "Template", "vllm-cuda-runtime-template", objects=template)

    def controller():
        while not cluster.get("inferenceservices", "tiny-int8"):
            time.sleep(0.02)
        annotations = cluster.get("inferenceservices", "tiny-int8")["spec"]["predictor"]["annotations"]
        labels, running = {"serving.kserve.io/inferenceservice": "tiny-int8"}, {"conditions": READY["conditions"]}
        servers.plant(
            cluster, "Pod", "p", labels, metadata={"annotations": annotations}, spec=servers.POD, status=running
        )
        servers.set_status(cluster, "inferenceservices", "tiny-int8", READY)
        servers.send(
            cluster,
            "PATCH",
            f"/api/v1/namespaces/{cluster.namespace}/secrets/tiny-int8-token",
            {"stringData": {"token": "t0ken"}},
        )

    threading.Thread(target=controller, daemon=True).start()
    server = deploy(settings, timeout=60)
    assert (server.url, server.token) == (READY["address"]["url"], "t0ken") and "t0ken" not in repr(server)
    assert deploy(settings, timeout=60).url == server.url
    (made,) = cluster.get("servingruntimes", "tiny-int8")["spec"]["containers"]
    assert made["image"] == container["image"] and made["command"][4:] == ["/mnt/models", *container["command"]]
    base, base_service = stored_model(settings, "base"), service_name(settings, "base", cluster)
    predictor = kserve.shift_traffic(cluster, "tiny-int8", base, 10)["spec"]["predictor"]
    assert (predictor["canaryTrafficPercent"], predictor["model"]["storage"]["path"]) == (10, f"{base.folder}/")
    assert json.loads(predictor["model"]["env"][0]["value"]) == base.files
    servers.plant(cluster, "InferenceService", base_service)
    assert len(undeploy(settings)) == 7 and [
        each["metadata"]["name"] for each in cluster.find("inferenceservices")
    ] == [base_service]
    assert undeploy(settings) == []
    with pytest.raises(LabError, match="shrinklab did not make it"):
        deploy(settings, role="base")


def test_a_stuck_service_is_explained(deployable, cluster):
    upload(deployable)
    servers.plant(
        cluster,
        "Pod",
        "p",
        {"serving.kserve.io/inferenceservice": "tiny-int8"},
        spec=servers.POD,
        status=servers.UNSCHEDULABLE,
    )
    with pytest.raises(LabError, match="Insufficient nvidia.com/gpu.*stop a workbench"):
        deploy(deployable, timeout=0)
    with pytest.raises(LabError, match="only in Serverless"):
        kserve.shift_traffic(cluster, "tiny-int8", stored_model(named(deployable), "quantized"), 10)


def test_an_incomplete_upload_is_not_served(deployable, cluster, s3):
    upload(deployable)
    for lost, message in (("model.safetensors", "is missing"), (folders.MANIFEST, "no complete upload")):
        s3.delete([f"tiny-int8/{lost}"])
        with pytest.raises(LabError, match=message):
            deploy(deployable)
    assert not cluster.find("inferenceservices")


def test_deploying_again_replaces_a_pod_that_refused_its_download(deployable, cluster):
    upload(deployable)
    for name, code in (("refused", download_check.REFUSED), ("crashed", 1)):
        container = {"name": "main", "ready": False, "restartCount": 1, "image": "i", "imageID": "", "state": {}}
        status = {"containerStatuses": [container | {"lastState": {"terminated": {"exitCode": code}}}]}
        labels = {"serving.kserve.io/inferenceservice": "tiny-int8"}
        servers.plant(cluster, "Pod", name, labels, spec=servers.POD, status=status)
    with pytest.raises(LabError, match="not ready"):
        deploy(deployable, timeout=0)
    assert [pod["metadata"]["name"] for pod in cluster.find("pods")] == ["crashed"]


def test_a_model_that_only_the_bucket_has_is_deployed_and_removed_under_its_name(deployable, cluster, tmp_path):
    upload(deployable)
    fresh = Settings.of(**deployable.given() | {"workspace": tmp_path / "fresh"})
    assert fresh.output_path != "tiny-int8"
    with pytest.raises(LabError, match="tiny-int8 is not ready"):
        deploy(fresh, timeout=0)
    assert "inferenceservices/tiny-int8" in undeploy(fresh)
