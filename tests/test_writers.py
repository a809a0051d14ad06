"""A stored folder has one writer, on a store that honours conditional writes and on one that ignores them."""

import itertools
import json
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import replace

import kit
import pytest
import servers
from botocore.awsrequest import AWSResponse
from rigs import races
from rigs.races import marked_complete, model, send

from shrinklab.errors import LabError
from shrinklab.storage import folders, lease, stored_models, switch, writer
from shrinklab.storage.connection import internal


@pytest.fixture(scope="module")
def older_store(tmp_path_factory):
    with servers.minio_of(races.RELEASES["2024.02"], tmp_path_factory.mktemp("minio-2024")) as connection:
        yield connection


@pytest.fixture(params=["store", pytest.param("older_store", marks=pytest.mark.slow)])
def bucket(request):
    connection = replace(request.getfixturevalue(request.param), bucket=f"b{uuid.uuid4().hex[:12]}")
    connection.client.create_bucket(Bucket=connection.bucket)
    return connection


def take_over(s3, checkpoint, prefix=""):
    """Upload as the next writer does once a lease has expired."""
    s3.delete([internal(f"{prefix}/model".lstrip("/"), "leases")])
    send(s3, checkpoint, prefix)


@pytest.mark.slow
def test_two_processes_leave_one_whole_model_or_none_marked_complete(bucket, tmp_path, monkeypatch):
    kit.attach(monkeypatch, bucket)
    results = json.loads(subprocess.check_output([sys.executable, races.__file__, tmp_path, "3", "0"]))
    assert [each.split(",")[0] for each in results] == ["undisturbed", "killed", "stalled"]


@pytest.mark.slow
@pytest.mark.parametrize("commits_before", [0, 1, 3, 5])  # the first mark, two files, and the last mark
def test_a_writer_that_wakes_after_its_successor_changes_nothing(bucket, tmp_path, monkeypatch, commits_before):
    old, late, successor = (model(tmp_path / name) for name in ("old", "late", "successor"))
    send(bucket, old)
    stalling, count, asleep = replace(bucket), itertools.count(), threading.Lock()

    def stall(**_):
        with asleep:
            if next(count) == commits_before:
                take_over(bucket, successor)

    stalling.client.meta.events.register("before-send.s3.CompleteMultipartUpload", stall)
    monkeypatch.setattr(writer, "ATTEMPTS", 1)
    with pytest.raises(LabError, match="keeps writing"):
        send(stalling, late)
    assert marked_complete(bucket, "model") == successor.files


def test_a_delete_that_lands_late_leaves_the_folder_marked_incomplete(s3, tmp_path, monkeypatch):
    old, late, successor = model(tmp_path / "old"), model(tmp_path / "late", shards=1), model(tmp_path / "successor")
    send(s3, old)
    stalling, waiting = replace(s3), [successor]
    stalling.client.meta.events.register(
        "before-send.s3.DeleteObjects", lambda **_: take_over(s3, waiting.pop()) if waiting else None
    )
    monkeypatch.setattr(writer, "ATTEMPTS", 1)
    with pytest.raises(LabError, match="keeps writing"):
        send(stalling, late)
    assert marked_complete(s3, "model") is None
    send(s3, successor)
    assert marked_complete(s3, "model") == successor.files


def test_of_two_that_find_no_lease_one_gets_it(s3):
    first, second = lease.Lease(s3, "model"), lease.Lease(s3, "model")
    first._replace(None)
    second._replace(None)
    assert first.is_held() and not second.is_held()
    seen = second._read()
    first.renew()
    second._replace(seen)
    assert first.is_held()
    first.release()
    first.renew()
    assert not s3.objects("")


@pytest.mark.slow
def test_a_live_writer_is_waited_for_and_a_dead_one_is_not(s3, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lease, "SECONDS", 1)
    checkpoint = model(tmp_path / "new")
    waiting = threading.Thread(target=send, args=(s3, checkpoint))
    with lease.holding(s3, "model"):
        waiting.start()
        time.sleep(3)
        assert not s3.objects("model")
    waiting.join()
    assert marked_complete(s3, "model") == checkpoint.files and "Waiting for another upload" in capsys.readouterr().err
    lease.Lease(s3, "model").acquire()
    started = time.monotonic()
    send(s3, checkpoint)
    assert 1 <= time.monotonic() - started < 10 and s3.objects("").keys() == {f"model/{n}" for n in s3.objects("model")}


def test_a_store_that_refuses_conditions_still_takes_uploads(s3, tmp_path):
    def refuse(params, **_):
        if {"If-Match", "If-None-Match"} & params["headers"].keys():
            return AWSResponse("", 501, {}, None), {"Error": {"Code": "NotImplemented"}}

    s3.client.meta.events.register("before-call.s3.PutObject", refuse)
    send(s3, checkpoint := model(tmp_path / "new"))
    assert marked_complete(s3, "model") == checkpoint.files


def test_a_versioned_bucket_takes_one_upload_after_another(bucket, tmp_path):
    bucket.client.put_bucket_versioning(Bucket=bucket.bucket, VersioningConfiguration={"Status": "Enabled"})
    for name, size in (("first", 10), ("empty", 0)):
        send(bucket, checkpoint := model(tmp_path / name, size=size))
        assert marked_complete(bucket, "model") == checkpoint.files


def interrupted(s3, checkpoint, monkeypatch):
    """Upload until the files are in place, and stop before the manifest says so."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer.Writer, "_remove", interrupt)
        send(s3, checkpoint)


@pytest.fixture
def unfinished(s3):
    """unfinished() gives the uploads that this test has left open. MinIO also lists those of other buckets."""

    def listed():
        return {upload["UploadId"] for upload in folders.unfinished_uploads(s3, "")}

    earlier = listed()
    return lambda: listed() - earlier


def test_interrupted_uploads_leave_nothing_behind_the_next(s3, tmp_path, monkeypatch, unfinished):
    for shards in (1, 2):
        interrupted(s3, model(tmp_path / str(shards), shards), monkeypatch)
    send(s3, last := model(tmp_path / "last", 3, base="another"))  # the name never held a model, so it is free
    assert marked_complete(s3, "model") == last.files and not s3.objects(".shrinklab")
    assert not unfinished()
    interrupted(s3, model(tmp_path / "successor", base="another"), monkeypatch)
    with pytest.raises(LabError, match="is taken"):
        send(s3, model(tmp_path / "third", base="third"))


def test_the_next_writer_aborts_what_a_dead_one_announced(s3, tmp_path, unfinished):
    send(s3, checkpoint := model(tmp_path / "new"))
    with lease.holding(s3, "model") as held:
        dead = switch.sole_writer(held, [("config.json", "0")])
        dead.__enter__()
    assert unfinished()
    send(s3, checkpoint)
    assert not unfinished() and not s3.objects(".shrinklab")


def copy(s3, key, to):
    s3.client.copy_object(Bucket=s3.bucket, Key=to, CopySource={"Bucket": s3.bucket, "Key": key})


def test_the_users_copies_of_the_kits_objects_are_kept(s3, tmp_path):
    send(s3, old := model(tmp_path / "old"))
    mine = ["model/config.json.bak", "model/old/config.json", ".shrinklab/staging/model/notes"]
    for key in mine:
        copy(s3, "model/config.json", key)
    for name in (*old.files, folders.MANIFEST):
        copy(s3, f"model/{name}", f"backup/{name}")
    send(s3, new := model(tmp_path / "new", shards=1))
    assert set(mine) < s3.objects("").keys() and list(stored_models.find_all(s3, "")) == ["model"]
    with pytest.raises(LabError, match="a copy of model"):
        send(s3, new.replace(output_path="backup"))
    s3.delete([f"backup/{folders.MANIFEST}"])
    with pytest.raises(LabError, match="not written by shrinklab for this folder"):
        send(s3, new.replace(output_path="backup"))
    assert folders.stamps(s3, "backup", old.files) == old.files
