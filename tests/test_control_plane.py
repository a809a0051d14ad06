"""The kit on a real control plane, with an attendee's rights: those of a project's admin."""

import json
import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import kit
import pytest
import servers
import yaml
from pipeline_yaml import parse
from rigs import control_plane, stand_ins

import shrinklab
from benchmarks import scripted
from shrinklab.classroom import roster
from shrinklab.classroom.plan import plan
from shrinklab.classroom.reset import reset
from shrinklab.classroom.status import status
from shrinklab.config import sources
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.notebook import serving
from shrinklab.openshift import capacity, kserve, kube, waits
from shrinklab.openshift.pipeline import definition, submit
from shrinklab.runtime import device, programs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane.running(tmp_path_factory.mktemp("plane")) as running:
        yield running


@pytest.fixture
def lab(plane, s3, evaluated, monkeypatch):
    """A new project. `settings` are for the attendee's small model, and `pipeline` for a run of the workshop's."""
    project = control_plane.new_project(plane, s3.variables())
    monkeypatch.setenv("KUBECONFIG", str(plane.attendee_file))
    monkeypatch.setattr(waits, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(submit, "POLL_SECONDS", 0.1)
    stand_ins.until(lambda: kube.offers_kind(project.namespace, "inferenceservices"))
    with stand_ins.pipeline_server(project) as server:
        where = {"namespace": project.namespace, "pipeline_url": server.url, "workspace": evaluated.workspace}
        pipeline = Settings.of(profile="workshop", **where)
        yield SimpleNamespace(
            project=project, server=server, settings=evaluated.replace(accelerator_count=1, **where), pipeline=pipeline
        )
    control_plane.clear(project)


def said(capsys):
    return "".join(capsys.readouterr())


def test_submit_deploy_new_weights_status_and_reset(lab, plane, s3):
    control_plane.hold_gpu(lab.project, "workbench")  # which leaves one for everything else
    assert submit.submit(lab.pipeline).state == "SUCCEEDED"
    sent = lab.server.runs[0].runtime_config.parameters
    assert (sent["storage_class"], sent["access_mode"]) == ("gp3", "ReadWriteOnce")
    assert [name for name in s3.objects(".shrinklab/pods") if name.endswith(".whl")]

    def served():
        (pod,) = lab.project.find("pods", "serving.kserve.io/inferenceservice=tiny-int8")
        return plane.world.loaded[pod["metadata"]["name"]]["tiny-int8/model.safetensors"]

    shrinklab.upload(lab.settings)
    assert shrinklab.deploy(lab.settings, timeout=60).token
    first, newer = served(), lab.settings.replace(num_calibration_samples=20)
    for stage in (shrinklab.quantize, shrinklab.evaluate, shrinklab.upload):
        stage(newer)
    with pytest.raises(LabError, match="serves other files"):
        shrinklab.load_test(newer)
    shrinklab.deploy(newer, timeout=60)
    assert first != served() == s3.objects("tiny-int8")["model.safetensors"]["ETag"]

    (row,) = status(newer)
    assert (row.problems, row.gpus) == ([], 2) and "1 inferenceservices" in row.leftovers
    (row,) = reset(newer, [roster.Attendee("me", lab.project.namespace, "", "")], really=True)
    assert not row.problems and not s3.objects("")
    stand_ins.until(lambda: [pod["metadata"]["name"] for pod in lab.project.find("pods")] == ["workbench"])
    assert not lab.project.find("persistentvolumeclaims")


def test_a_yaml_compiled_in_the_lab_has_defaults_that_work_there(lab, tmp_path):
    defaults = parse(
        definition.compile_to(tmp_path / "p.yaml", lab.settings.replace(s3_prefix="me", prefetched="s3://p"))
    ).defaults
    expected = {"s3_prefix": "me", "prefetched": "s3://p", "storage_class": "gp3", "access_mode": "ReadWriteOnce"}
    assert expected.items() <= defaults.items() and "profile" not in defaults
    assert defaults["model_id"] == "ibm-granite/granite-3.2-2b-instruct"  # the lab's own is a folder, which no pod has


def test_a_volume_that_cannot_be_made_ends_the_run_with_its_cause(lab, monkeypatch):
    assert submit.VOLUME_SECONDS < 60
    monkeypatch.setattr(submit, "VOLUME_SECONDS", 1)
    with pytest.raises(LabError, match="stopped.*MULTI_NODE_MULTI_WRITER not supported.*access_mode"):
        submit.submit(lab.pipeline.replace(access_mode="ReadWriteMany"))
    assert lab.server.states == ["CANCELED"]


@pytest.mark.parametrize(
    ("lack", "cause"), [("gpu", "Insufficient nvidia.com/gpu"), ("quota", "quota of requests.nvidia.com/gpu")]
)
def test_a_wait_for_a_gpu_names_its_cause_and_ends(lab, monkeypatch, capsys, lack, cause):
    if lack == "quota":
        control_plane.set_quota(lab.project, gpus=1)
    for name in ("workbench", "neighbour")[: 1 if lack == "quota" else 2]:
        control_plane.hold_gpu(lab.project, name)
    monkeypatch.setattr(submit, "WAIT_SECONDS", 6)
    with pytest.raises(LabError, match=f"still waiting.*{cause}"):
        submit.submit(lab.pipeline)
    assert cause in said(capsys)
    shrinklab.upload(lab.settings)
    with pytest.raises(LabError, match=f"not ready.*{cause}"):
        shrinklab.deploy(lab.settings, timeout=5)

    assert serving.can_deploy(lab.settings)  # with no GPU of its own, a workbench has no choice
    monkeypatch.setattr(device, "has_gpu", lambda: True)
    monkeypatch.setattr(capacity, "PROBE_SECONDS", 1)
    assert not serving.can_deploy(lab.settings) and "no GPU to spare" in said(capsys)
    assert not [pod for pod in lab.project.find("pods") if "probe" in pod["metadata"]["name"]]


def test_a_gpu_workbench_uses_the_cluster_when_it_has_a_gpu_to_spare(lab, monkeypatch):
    control_plane.hold_gpu(lab.project, "workbench")
    monkeypatch.setattr(device, "has_gpu", lambda: True)
    assert serving.can_deploy(lab.settings)


def test_earlier_runs_volumes_do_not_spend_the_quota(lab, tmp_path):
    control_plane.set_quota(lab.project, persistentvolumeclaims=1)
    compiled = definition.compile_to(tmp_path / "p.yaml", lab.pipeline)
    assert [submit.submit(lab.pipeline, compiled=compiled).state for _ in range(2)] == ["SUCCEEDED"] * 2


def test_a_connection_that_uploads_also_deploys(lab, s3, store, monkeypatch):
    """It has a blank bucket and stray spaces, and the project has no `storage-config`."""
    kit.attach(monkeypatch, store)
    typed = store.variables() | {"AWS_S3_BUCKET": "", "AWS_S3_ENDPOINT": f" {store.endpoint}/ "}
    servers.plant(lab.project, "Secret", "untidy", stringData=typed)
    settings = lab.settings.replace(secret_name="Untidy", s3_prefix=lab.project.namespace)
    shrinklab.upload(settings)
    assert shrinklab.deploy(settings, timeout=60)
    assert "secrets/tiny-int8-storage" in shrinklab.undeploy(settings)


def test_a_load_test_reaches_vllm_and_not_its_token_proxy(lab, monkeypatch, tmp_path):
    shrinklab.upload(lab.settings)
    server, cluster = shrinklab.deploy(lab.settings, timeout=60), kube.Cluster(lab.project.namespace)
    assert (
        "through its token proxy" in kserve.for_load_test(cluster, replace(server)).engine
    )  # from outside the cluster
    monkeypatch.setattr(kube, "ACCOUNT", tmp_path)
    (pod,) = kserve._pods(cluster, server.model)
    with scripted.serving() as url:
        pod["spec"]["containers"][0]["ports"] = [{"containerPort": int(url.rpartition(":")[2])}]
        monkeypatch.setattr(kserve, "_pods", lambda *_: [pod])
        direct = kserve.for_load_test(cluster, server)
    assert (direct.url, direct.token, direct.engine) == (url, "", "vLLM on KServe")


def test_the_workbenchs_ca_is_used_and_an_unreachable_cluster_is_named(lab, plane, tmp_path, monkeypatch, capsys):
    config = json.loads(plane.attendee_file.read_text())
    authority = config["clusters"][0]["cluster"].pop("certificate-authority")  # as `oc login` leaves it
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    assert not serving.can_deploy(lab.settings) and "Cannot reach the cluster" in said(capsys)
    monkeypatch.setenv("SSL_CERT_FILE", authority)
    assert serving.can_deploy(lab.settings)


def test_plan_applied_twice_leaves_workbenches_stopped_and_disturbs_nobody(plane, settings, tmp_path, monkeypatch):
    attendees = [roster.Attendee(name, f"class-{name}", "", name) for name in ("one", "two")]
    given = settings.replace(profile="workshop", quantization_type="int4", minio_image="example.com/minio:1")
    record = plan(given, attendees)
    env = os.environ | {"PATH": f"{programs.install('kubernetes-client')}/bin:{os.defpath}", "HOME": str(tmp_path)}
    projects = [plane.admin.within(attendee.namespace) for attendee in attendees]

    def apply():
        """Apply the files as the instructor does, and run each Job's script with its own account, as its pod would."""
        files = [word for path in record.manifests for word in ("-f", path)]
        subprocess.run(
            ["kubectl", "apply", "--validate=false", *files],
            env=env | {"KUBECONFIG": str(plane.admin_file)},
            check=True,
        )
        for project in projects:
            config = json.loads(plane.admin_file.read_text())
            config["users"][0]["user"]["as"] = f"system:serviceaccount:{project.namespace}:workbench-setup"
            config["contexts"][0]["context"]["namespace"] = project.namespace
            for name, text in (
                project.get("configmaps", "workbench-setup")["data"] | {"config": json.dumps(config)}
            ).items():
                (tmp_path / name).write_text(text)
            (container,) = project.get("jobs", "workbench-setup")["spec"]["template"]["spec"]["containers"]
            subprocess.run(
                container["command"], cwd=tmp_path, env=env | {"KUBECONFIG": str(tmp_path / "config")}, check=True
            )
        return [project.get("notebooks", "workbench") for project in projects]

    first = apply()
    assert all(each["metadata"]["annotations"][stand_ins.STOPPED] != stand_ins.LOCK for each in first)
    start = {"metadata": {"annotations": {stand_ins.STOPPED: None}}}
    servers.send(plane.admin, "PATCH", "/apis/kubeflow.org/v1/namespaces/class-one/notebooks/workbench", start)
    before = [project.get("notebooks", "workbench") for project in projects]
    assert apply() == before and [stand_ins.STOPPED in each["metadata"]["annotations"] for each in before] == [
        False,
        True,
    ]

    assert before[0]["metadata"]["annotations"]["notebooks.opendatahub.io/last-image-selection"]
    for variable in before[0]["spec"]["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    expected = {"quantization_type": "int4", "s3_prefix": "one", "prefetched": "s3://prefetched", "profile": "workshop"}
    assert expected.items() <= sources.load({}).given().items()
    assert "example.com/minio:1" in record.manifests[0].read_text()
    (quota,) = [
        each for each in yaml.safe_load_all(record.manifests[1].read_text()) if each["kind"] == "ResourceQuota"
    ][:1]
    assert int(quota["spec"]["hard"]["persistentvolumeclaims"]) >= 2 + record.pipeline_runs_a_day_in_the_quota >= 12
    assert (record.cpus, record.memory_gib, record.pipeline_server_storage_gb) == (6.6, 38.8, 20)
