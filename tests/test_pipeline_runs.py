"""Submitting the pipeline, and running its steps."""

import json
import subprocess

import kit
import pod_environment
import pytest
import servers
import yaml
from pipeline_yaml import STEPS
from rigs import stand_ins

from shrinklab import quantize, upload
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift import kube
from shrinklab.openshift.pipeline import definition, local, submit
from shrinklab.openshift.placement import Placement
from shrinklab.openshift.pods import check, download, environment
from shrinklab.storage import folders
from shrinklab.storage.workspace import Workspace


@pytest.fixture
def first_step(cluster, s3, settings, monkeypatch):
    """The check step, reading its Secrets from a real API server."""
    servers.plant(cluster, "Secret", "aws-connection-my-models", stringData=s3.variables())
    servers.plant(cluster, "Secret", "hub", stringData={"HF_TOKEN": "hf_example"})
    monkeypatch.setattr(kube, "Cluster", lambda: cluster)
    monkeypatch.setenv("HF_TOKEN", "")
    given = definition.arguments(settings) | {"secret_name": "My - Models", "output_path": check.DEFAULT_OUTPUT}
    return lambda **changes: check.run(given | changes)


def test_the_first_step_resolves_names(first_step, settings):
    resolved = first_step(
        quantization_type="int4", access_mode="ReadWriteOnce", accelerator_count=1.0, hf_token_secret="hub"
    )
    assert (resolved["secret"], resolved["count"], resolved["selector"]) == ("aws-connection-my-models", "1", {})
    assert resolved["volume_selector"] == {"nvidia.com/gpu.present": "true"}
    assert json.loads(resolved["settings"])["output_path"] == f"{settings.model.base_name}-int4-pipeline"
    assert "hf_example" not in json.dumps(resolved)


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


def test_the_steps_with_no_gpu_refuse_a_taken_name_unless_overwrite_is_set(
    first_step, evaluated, s3, tmp_path, monkeypatch
):
    upload(evaluated)
    with pytest.raises(LabError, match="is taken"):
        first_step(output_path="tiny-int8", model_id="owner/other")
    (tmp_path / "connection").mkdir()
    monkeypatch.setenv(environment.CONNECTION, str(tmp_path / "connection"))
    monkeypatch.setenv(environment.VOLUME, str(tmp_path / "volume"))
    other = {"output_path": "tiny-int8", "quantization_type": "fp8", "secret_name": "My - Models"}
    with pytest.raises(LabError, match="is taken"):
        download.run(first_step(**other)["settings"])
    download.run(first_step(**other, overwrite=True)["settings"])


def test_a_cache_format_and_an_ignore_list_reach_the_steps_and_the_name(first_step, settings):
    wanted = settings.replace(kv_cache="fp8", ignore="re:.*layers.[0,1].mlp.*, lm_head")
    reached = Settings.of(
        **json.loads(first_step(**definition.arguments(wanted) | {"secret_name": "My - Models"})["settings"])
    )
    assert reached.recipe == wanted.recipe and reached.output_path == f"{wanted.output_path}-pipeline"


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


def test_submit_refuses_files_that_pods_cannot_read(settings, tmp_path):
    with pytest.raises(LabError, match="Pods cannot read"):
        submit.submit(settings)
    (tmp_path / "mine.yaml").write_text("stage: {}")
    with pytest.raises(LabError, match="set recipe to its s3:// address"):
        submit.submit(settings.replace(model_id=None, recipe=tmp_path / "mine.yaml"))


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
    stored = folders.require_complete(s3, f"{settings.output_path}-pipeline").files
    assert stored["model.safetensors"].sha256 == quantize(settings).files["model.safetensors"]
    run = settings.workspace / "runs" / "pipeline"
    outputs = "".join(path.read_text() for path in run.rglob("*") if path.is_file())
    assert not (run / "volume").exists() and s3.secret_key not in outputs
    assert all(
        sign in outputs
        for sign in (
            "verdict_passed",
            "quantized_mb",
            "shrinklab_quiz_acc",
            f"Verdict on {settings.output_path}-pipeline: pass",
        )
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
    assert not (settings.workspace / "runs" / "pipeline" / "volume").exists() and not s3.objects(
        f"{settings.output_path}-pipeline"
    )


@pytest.mark.slow
def test_a_failing_verdict_fails_the_run_and_keeps_the_model(settings, s3):
    given = settings.replace(method="rtn", eval_tasks="none", max_kl=1e-9).given()
    result = kit.command("submit", "--local", *kit.flags(**given), check=False)
    assert result.returncode == 1 and "max_kl 1e-09" in result.stderr
    assert folders.require_complete(s3, f"rejected/{settings.output_path}-pipeline") and not s3.objects(
        f"{settings.output_path}-pipeline"
    )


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
