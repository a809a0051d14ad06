"""The real command of a deployed server's container, on what KServe might download."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from rigs import races

from shrinklab.config.settings import Settings
from shrinklab.openshift import kserve_manifests
from shrinklab.storage import download_check, folders, writer
from shrinklab.storage import upload as stage

SERVER = {"containers": [{"name": "kserve-container", "command": ["echo", "started"], "args": ["--port=8080"]}]}


def download(s3, folder, names=None):
    """Fetch a whole prefix as KServe does, which leaves out empty objects."""
    for name, item in s3.objects("model").items():
        if item["Size"] and (names is None or name in names):
            s3.client.download_file(s3.bucket, item["Key"], folders.inside(folder, name))
    return folder


def start(files, folder, through=()):
    """Run the container of a deployment of these files. Returns what it printed."""
    settings = Settings.of(profile="workshop")
    *_, service = kserve_manifests.manifests("m", "model", "s", settings.serving, settings.placement, files=files)
    (container,) = kserve_manifests.checking_first(SERVER)["containers"]
    words = [str(folder) if word == "/mnt/models" else word for word in container["command"] + container["args"]]
    env = {each["name"]: each["value"] for each in service["spec"]["predictor"]["model"].get("env", ())}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run([*through, *words], env=env, capture_output=True, text=True, cwd="/")
    assert result.returncode == (0 if result.stdout else download_check.REFUSED), result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def deployed(s3, tmp_path):
    checkpoint = races.model(tmp_path / "old")
    (checkpoint.path / "empty").touch()
    checkpoint = checkpoint.replace(files=checkpoint.files | {"empty": download_check.sha256(tmp_path / "none")})
    races.send(s3, checkpoint)
    return checkpoint


def test_a_whole_model_starts_also_beside_the_users_notes(s3, deployed, tmp_path):
    s3.client.put_object(Bucket=s3.bucket, Key="model/notes.json", Body=b"{}")
    folder = download(s3, tmp_path / "pod")
    assert start(deployed.files, folder) == start(None, folder) == "started --port=8080\n"


def test_it_runs_as_a_user_with_no_name_or_home(s3, deployed, tmp_path):
    through = ["unshare", "--map-user=1000770000"]
    if not shutil.which("unshare") or subprocess.run([*through, "true"]).returncode:
        pytest.skip("cannot become another user")
    assert start(deployed.files, download(s3, tmp_path / "pod"), through).startswith("started")


@pytest.mark.parametrize("pinned", [True, False])
def test_a_pod_that_downloads_across_an_upload_does_not_start(s3, deployed, tmp_path, monkeypatch, pinned):
    files, remove = deployed.files if pinned else None, writer.Writer._remove
    early = download(s3, tmp_path / "early")
    monkeypatch.setattr(writer.Writer, "_remove", lambda *args: (download(s3, tmp_path / "during"), remove(*args)))
    races.send(s3, new := races.model(tmp_path / "new", shards=1))
    assert "an upload was replacing it" in start(files, tmp_path / "during")
    assert "tokenizer.json is missing, or is not this model's" in start(files, download(s3, early, ["tokenizer.json"]))
    assert "-of-2.safetensors is missing, or is not" in start(new.files if pinned else None, download(s3, early))
    after = start(files, download(s3, tmp_path / "after"))
    assert "replaced since it was deployed" in after if pinned else after.startswith("started")


def test_a_withdrawn_model_does_not_start(s3, deployed, tmp_path):
    stage.follow(deployed, races.PASS.replace(verdict=races.PASS.verdict.replace(outcome="fail")), s3, "")
    assert "withdrawn" in start(deployed.files, download(s3, tmp_path / "pod"))


def test_neither_kserve_nor_the_kubelet_would_rewrite_the_command():
    (container,) = kserve_manifests.runtime("m")["spec"]["containers"]
    assert container["command"][-3:] == ["vllm", "serve", "/mnt/models"]
    assert not [mark for mark in ("{{", "$(", "$$") for word in container["command"] if mark in word]
