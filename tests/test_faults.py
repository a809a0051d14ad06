"""Faults on real parts. Those of S3 alone are in test_upload.py, and those of the Hub in test_download.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import kit
import pytest

from shrinklab import download, evaluate, quantize, upload
from shrinklab.errors import LabError
from shrinklab.records.storage import Manifest
from shrinklab.runtime import digests
from shrinklab.storage import folders
from shrinklab.storage.workspace import Workspace

KILLER = """
import os, sys, importlib
module, name, count = sys.argv[1].split(":")
owner = importlib.import_module(module)
if "." in name:
    owner, name = getattr(owner, name.split(".")[0]), name.split(".")[1]
real, calls = getattr(owner, name), []
def then_die(*args, **kwargs):
    result = real(*args, **kwargs)
    calls.append(1)
    if len(calls) == int(count):
        os.kill(os.getpid(), 9)
    return result
setattr(owner, name, then_die)
from shrinklab.cli import main
main(sys.argv[2:])
"""


def killed(after, stage, settings):
    """Run a stage, and `kill -9` it when a function returns for the nth time."""
    result = subprocess.run(
        [sys.executable, "-c", KILLER, after, stage, *kit.flags(**settings.given())], capture_output=True
    )
    assert result.returncode == -9, result.stderr


def test_a_killed_download_is_finished_by_the_next(settings, s3, tiny):
    folders.put(s3, tiny(), digests.of_folder(tiny()), "base", Manifest())
    stored = settings.replace(model_id=f"s3://{s3.bucket}/base")
    killed("shrinklab.storage.folders:get:1", "download", stored)
    assert download(stored).digest == download(settings).digest


@pytest.mark.slow
@pytest.mark.parametrize("after", ["shrinklab.quantization.saving:save:1", "pathlib:Path.rename:1"])
def test_a_killed_quantize_leaves_the_old_model_whole(evaluated, after):
    old = evaluate(evaluated).files
    killed(after, "quantize", evaluated.replace(seed=1, num_calibration_samples=20))
    assert evaluate(evaluated).files == old
    assert quantize(evaluated.replace(seed=1, num_calibration_samples=20)).files != old
    assert [path.name for path in (evaluated.workspace / "models").iterdir()] == ["tiny-int8"]


@pytest.mark.slow
def test_a_killed_evaluate_leaves_no_half_result(evaluated):
    expected = evaluate(evaluated).closeness
    shutil.rmtree(evaluated.workspace / "cache")
    killed("shrinklab.evaluation.closeness:head_input:2", "evaluate", evaluated)
    assert evaluate(evaluated).closeness == expected


@pytest.mark.parametrize(("after", "whole"), [("transfers:send", True), ("writer:Writer._remove", False)])
@pytest.mark.slow
def test_a_killed_upload_is_finished_by_the_next(evaluated, s3, monkeypatch, after, whole):
    monkeypatch.setattr("shrinklab.storage.lease.SECONDS", 1)
    upload(evaluated)
    newer = evaluated.replace(num_calibration_samples=20)
    files = quantize(newer).files
    evaluate(newer)
    killed(f"shrinklab.storage.{after}:1", "upload", newer)
    assert folders.read_manifest(s3, "tiny-int8").complete == whole
    assert upload(newer).bytes_sent == 0
    assert {name: entry.sha256 for name, entry in folders.require_complete(s3, "tiny-int8").files.items()} == files


def test_two_runs_cannot_work_on_one_model(evaluated):
    with Workspace(evaluated.workspace).lock("tiny-int8"):
        result = kit.command("upload", *kit.flags(**evaluated.given()), check=False)
    assert result.returncode == 1 and "Another run is using 'tiny-int8'" in result.stderr


def test_an_attendees_file_in_a_models_folder_is_not_lost(evaluated):
    (Workspace(evaluated.workspace).model("tiny-int8") / "notes.txt").touch()
    with pytest.raises(LabError, match="notes.txt is not the kit's"):
        quantize(evaluated.replace(seed=1))


def can(*command):
    return shutil.which(command[0]) and subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(
    not can("unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"), reason="cannot mount a small disk"
)
def test_a_full_disk_is_named_and_the_old_model_survives(evaluated, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    words = " ".join(kit.flags(**evaluated.replace(workspace=disk / "w", num_calibration_samples=20).given()))
    script = f"""mount -t tmpfs -o size=8m none {disk} && cp -r {evaluated.workspace} {disk}/w
        head -c 60000 /dev/zero > {disk}/spare; cat /dev/zero > {disk}/filler 2>/dev/null; rm {disk}/spare
        {sys.executable} -m shrinklab quantize {words}; echo "status $?"; ls -A {disk}/w/models
        diff -r {evaluated.workspace}/models {disk}/w/models && echo same"""
    result = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["status", "1", "tiny-int8", "same"] and "is full" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not can("unshare", "--map-user=1000770000", "true"), reason="cannot become another user")
def test_a_user_with_no_passwd_entry_or_home(settings, s3):
    env = {name: value for name, value in os.environ.items() if name not in ("HOME", "USER", "LOGNAME")}
    for stage in ("quantize", "evaluate", "upload"):
        command = [
            "unshare",
            "--map-user=1000770000",
            sys.executable,
            "-m",
            "shrinklab",
            stage,
            *kit.flags(**settings.given()),
        ]
        result = subprocess.run(command, env=env, capture_output=True, text=True, cwd=Path(settings.workspace).parent)
        assert result.returncode == 0, result.stderr
    assert folders.require_complete(s3, settings.output_path) and not (settings.workspace.parent / "~").exists()
