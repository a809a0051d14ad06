import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import kit
import pytest
import servers
import yaml

from shrinklab import quantize, upload
from shrinklab.api.deploy import stored_model
from shrinklab.classroom import manifests, prefetch, roster
from shrinklab.classroom.plan import plan
from shrinklab.classroom.reset import reset
from shrinklab.classroom.status import status
from shrinklab.errors import LabError
from shrinklab.notebook import batch
from shrinklab.records.storage import Manifest
from shrinklab.runtime import digests, programs
from shrinklab.runtime import kit as own
from shrinklab.storage import folders
from shrinklab.storage.workspace import Workspace

HEADER = "attendee,namespace,bucket,prefix\n"
TWO = [roster.Attendee("Élève Un", "lab-1", "models", "a/one"), roster.Attendee("user2", "lab-2", "models", "a/one2")]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """A reset puts notebooks back, so it must never see the real checkout."""
    root = tmp_path / "checkout"
    (root / "notebooks").mkdir(parents=True)
    (root / "notebooks" / "01_lesson.ipynb").write_text("clean")
    for words in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm start"):
        subprocess.run(["git", *words.split()], cwd=root, check=True)
    monkeypatch.setattr(own, "ROOT", root)
    return root


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "Élève Un,lab-1,models,a/one\nuser2,lab-2,models,a/one2\n",
        "\ufeffTuesday's class;;;\r\n\r\nPrefix ;Attendee;NAMESPACE;Bucket;Notes\r\n"
        "/a/one/; Élève  Un;Lab-1;Models;x\r\n;;;;\r\na/one2;user2;lab-2;models\r\n",
    ],
)
def test_a_roster_as_a_spreadsheet_saves_it(tmp_path, text):
    (tmp_path / "r.csv").write_bytes(text.encode())
    assert roster.read(tmp_path / "r.csv", []) == TWO and roster.read(tmp_path / "r.csv", ["USER2"]) == TWO[1:]
    with pytest.raises(LabError, match="Did you mean 'user2'"):
        roster.read(tmp_path / "r.csv", ["usr2"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,n1,bkt,x\nb,n2,bkt,x/y", "overlap"),
        ("a,n1,bkt,\nb,n2,bkt,y", "the whole bucket"),
        ("a,n1,,x\nb,n2,bkt,x", "overlap"),
        ("a,n1,bkt,x\nb,n1,bkt,y", "same namespace"),
        ("a,n1,bkt,../x", "letters, digits"),
        ("a,<b>,bkt,x", "not a project's name"),
        (",n1,bkt,x", "no attendee"),
    ],
)
def test_an_unsafe_roster_is_refused(tmp_path, rows, message):
    (tmp_path / "r.csv").write_text(HEADER + rows)
    with pytest.raises(LabError, match=message):
        roster.read(tmp_path / "r.csv", [])


def names(project):
    kinds = (
        "pods",
        "persistentvolumeclaims",
        "inferenceservices",
        "servingruntimes",
        "experiments",
        "secrets",
        "roles",
    )
    return {item["metadata"]["name"] for kind in kinds for item in project.find(kind)}


@pytest.mark.slow
def test_thirty_attendees_upload_at_once_and_are_watched_and_reset(evaluated, s3, cluster, tmp_path):
    attendees = [roster.Attendee(f"user{n}", f"{cluster.namespace}-{n}", s3.bucket, f"lab-{n}") for n in range(30)]

    def attend(attendee):
        servers.plant(cluster, "Namespace", attendee.namespace)
        workspace = shutil.copytree(evaluated.workspace, tmp_path / attendee.name)
        command = kit.flags(**evaluated.replace(workspace=workspace, s3_prefix=attendee.prefix).given())
        kit.command("upload", *command)
        return servers.fill(cluster.within(attendee.namespace), attendee.prefix, s3)

    with ThreadPoolExecutor(30) as pool:
        theirs = {key for keys in pool.map(attend, attendees) for key in keys}
    rows = status(evaluated, attendees)
    assert {(row.stage, row.verdict, row.gpus, len(row.pending), len(row.leftovers)) for row in rows} == {
        ("upload", "pass", 1, 1, 5)
    }
    before = s3.objects("")
    listed = reset(evaluated, attendees, really=False)
    assert s3.objects("") == before and all(len(row.items) > 15 for row in listed)
    removed = reset(evaluated, [roster.Attendee("lost", "", "absent", "x"), *attendees], really=True)
    assert "no bucket 'absent'" in removed[0].problems[0] and removed[1:] == listed
    assert s3.objects("").keys() == theirs
    assert {upload["Key"].split("/", 1)[1] for upload in folders.unfinished_uploads(s3, "")} == {"their-upload"}
    assert all(
        names(cluster.within(a.namespace)) == {"their-done", "their-gpu", "waiting", "my-shrinklab", "their-model"}
        for a in attendees
    )
    assert not [row for row in reset(evaluated, attendees, really=True) if row.items or row.problems]


@pytest.mark.slow
def test_a_prefix_of_over_a_thousand_objects_is_handled_whole(settings, s3, tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(1010):
        (tmp_path / "many" / str(number)).write_text("same")
    folders.put(s3, tmp_path / "many", digests.of_folder(tmp_path / "many"), "big", Manifest(kind="model"))
    servers.put(s3, "big/zzz")
    assert len(reset(settings, None, really=True)[0].items) >= 1011 and list(s3.objects("")) == ["big/zzz"]


def test_my_own_reset_keeps_the_base_my_files_my_copies_and_other_prefixes(evaluated, s3, checkout):
    upload(evaluated)
    upload(evaluated.replace(s3_prefix="neighbour"))
    stored_model(evaluated, "base")
    for name in s3.objects("tiny-int8"):
        s3.client.copy({"Bucket": s3.bucket, "Key": f"tiny-int8/{name}"}, s3.bucket, f"my-copy/{name}")
    mine = [
        evaluated.workspace / name
        for name in ("notes.txt", "models/tiny-int8/notes.txt", "models/own/a", "reports/own.html", "runs/own.ipynb")
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (checkout / "notebooks" / "01_lesson.ipynb").write_text("edited")
    (checkout / "notebooks" / "scratch.ipynb").write_text("mine")
    kept = {
        name
        for name in s3.objects("")
        if name.startswith(("neighbour/", f"{evaluated.model.base_name}-base/", "my-copy/"))
    }
    assert status(evaluated)[0].stage == "upload"
    with Workspace(evaluated.workspace).lock("tiny-int8"), pytest.raises(LabError, match="Another run"):
        reset(evaluated, None, really=True)

    assert not reset(evaluated, None, really=True)[0].problems
    assert s3.objects("").keys() == kept and all(path.read_text() == "mine" for path in mine)
    assert not list(evaluated.workspace.glob("records/*/*")) and not list(evaluated.workspace.rglob("*.safetensors"))
    assert [path.read_text() for path in sorted((checkout / "notebooks").iterdir())] == ["clean", "mine"]
    assert [path.read_text() for path in evaluated.workspace.glob("backups/*/*")] == ["edited"]
    assert status(evaluated)[0].stage == "download"


def test_a_workbench_is_asked_to_reset_its_own_files(settings, s3, cluster, tmp_path, monkeypatch):
    """There is no kubelet here, so a script stands in for `oc exec`, and for the kit inside the workbench."""
    inner = tmp_path / "home" / "shrinklab" / ".venv" / "bin" / "shrinklab"
    inner.parent.mkdir(parents=True)
    inner.write_text('#!/bin/sh\necho "{\\"attendees\\": [{\\"items\\": [\\"$*\\"]}]}"\n')
    (tmp_path / "oc").write_text(f'#!/bin/sh\nshift 7\nHOME={tmp_path}/home exec "$@"\n')
    for script in (inner, tmp_path / "oc"):
        script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    attendees = [roster.Attendee("a", cluster.namespace, "", "a")]
    assert "No workbench is running" in reset(settings, attendees, really=True)[0].notes[0]
    servers.plant(
        cluster, "Pod", "workbench-0", {"notebook-name": "workbench"}, spec=servers.POD, status={"phase": "Running"}
    )
    assert reset(settings, attendees, really=True)[0].items == ["reset --files-only --json --yes"]


def test_the_plan_is_accepted_by_a_cluster_and_survives_a_reset(settings, cluster, s3):
    attendees = [roster.Attendee('<b>"One"</b>: {x}', f"{cluster.namespace}-a", "", "a")]
    record = plan(settings.replace(profile="workshop"), attendees)
    assert record.gpus == 1 and 60 <= record.minutes_for_the_main_job <= 90
    texts = [(settings.workspace / "class" / name).read_text() for name in ("storage.yaml", "attendees.yaml")]
    objects = [each for text in texts for each in yaml.safe_load_all(text)]
    for each in objects:
        cluster.within(each["metadata"].get("namespace", "")).apply(each)
    assert (
        cluster.get("namespaces", attendees[0].namespace)["metadata"]["annotations"]["openshift.io/display-name"]
        == attendees[0].name
    )
    assert not reset(settings, attendees, really=True)[0].items
    keys = json.loads((settings.workspace / "class" / "keys.json").read_text())
    assert not any(key in record.model_dump_json() for key in keys.values()) and keys[manifests.ADMIN] not in texts[1]
    plan(settings.replace(profile="workshop"), attendees)
    assert (settings.workspace / "class" / "attendees.yaml").read_text() == texts[1]


@pytest.mark.slow
def test_the_classes_keys_reach_their_own_prefix_only(evaluated, s3, tmp_path, monkeypatch):
    attendees = [roster.Attendee(name, name, s3.bucket, name) for name in ("one", "two")]
    script = manifests.setup_script(attendees, {"one": "secret-of-one", "two": "secret-of-two"})
    env = {
        "MC_HOST_class": s3.endpoint.replace("//", f"//{s3.access_key}:{s3.secret_key}@"),
        "MC_CONFIG_DIR": str(tmp_path / "mc"),
    }
    for _ in range(2):
        subprocess.run(
            ["sh", "-c", script], env=env | {"PATH": f"{programs.install('minio-client')}/bin:{os.defpath}"}, check=True
        )
    kit.attach(monkeypatch, replace(s3, access_key="key-one", secret_key="secret-of-one"))
    assert upload(evaluated.replace(s3_prefix="one")).bytes_sent
    with pytest.raises(LabError, match="These keys may not"):
        upload(evaluated.replace(s3_prefix="two"))


@pytest.mark.parametrize("place", ["folder", "s3"])
@pytest.mark.slow
def test_a_latecomer_catches_up_from_what_was_prefetched(settings, s3, tiny, tmp_path, place):
    cache = tmp_path / "cache" if place == "folder" else f"s3://{s3.bucket}/prefetched"
    (tmp_path / "sets" / "words").mkdir(parents=True)
    shutil.copy(own.BUNDLED / "calibration.jsonl", tmp_path / "sets" / "words" / "train.jsonl")
    common = settings.replace(prefetched=cache, calibration_data="owner/words", qa_model_id=tiny())
    prefetch.prefetch(common.replace(data_dir=tmp_path / "sets"))
    late = common.replace(workspace=tmp_path / "late", s3_prefix="late")
    assert prefetch.catch_up(late, "06").done == "download, quantize, evaluate, upload"
    stored = folders.require_complete(s3, f"late/{late.output_path}").files["model.safetensors"].sha256
    assert stored == quantize(common.replace(workspace=tmp_path / "punctual")).files["model.safetensors"]


@pytest.mark.parametrize("number", ["99", "12", "-1", "²", "all"])
def test_nobody_is_ready_for_a_notebook_that_does_not_exist(settings, number):
    with pytest.raises(LabError, match="no notebook .* from 00 to 11"):
        prefetch.catch_up(settings, number)


@pytest.mark.parametrize("text", ["1e3", "08", "0o7", "0X1F", "1_0e1", "n", "Y"])
def test_a_prefix_that_go_would_read_as_a_number_or_a_boolean_is_quoted(settings, text):
    record = plan(settings, [roster.Attendee(text, "lab-1", "", text)])
    written = record.manifests[1].read_text()
    assert f": '{text}'\n" in written and f": {text}\n" not in written


def test_a_batch_gets_distinct_names_and_is_checked_first():
    runs = batch.combinations({"model_id": ["o/SmolLM2-135M", "o/SmolLM2-360M"], "quantization_type": ["int4", "fp8"]})
    assert [re.sub("-[0-9a-f]{4}-", "-", run.output_path) for run in runs] == [
        f"smollm2-{size}-{kind}" for size in ("135m", "360m") for kind in ("int4", "fp8")
    ]
    with pytest.raises(LabError, match="Did you mean 'int8'"):
        batch.combinations({"quantization_type": ["int4", "it8"]})


@pytest.mark.slow
def test_a_batch_goes_on_after_a_failure_and_skips_what_is_done(settings, tiny, tmp_path):
    broken = shutil.copytree(tiny(), tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    values = settings.given() | {"model_id": [str(broken), str(tiny())], "eval_tasks": "none"}
    (tmp_path / "batch.yaml").write_text(yaml.safe_dump(values))
    for outcome in ("done  ", "done before"):
        result = subprocess.run(
            [sys.executable, "-m", "shrinklab", "run", "03", "04", "-f", tmp_path / "batch.yaml"],
            capture_output=True,
            text=True,
        )
        assert result.returncode == 1 and "-int8: 03_quantize failed in cell [" in result.stderr
        assert result.stdout.count("Comparison") == 1 and outcome in result.stdout and "pass" in result.stdout
