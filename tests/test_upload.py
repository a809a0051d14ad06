import base64
import hashlib
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import kit
import pytest
import servers

from shrinklab import evaluate, upload
from shrinklab.errors import LabError
from shrinklab.records.storage import Manifest
from shrinklab.runtime import digests, programs
from shrinklab.storage import folders, minio
from shrinklab.storage.connection import STAMP, Connection
from shrinklab.storage.workspace import Workspace

KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "very-secret"}


def put(s3, folder, files, to="model"):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folders.put(s3, folder, digests.of_folder(folder), to, Manifest())


def contents(s3, folder=""):
    return {
        name: s3.client.get_object(Bucket=s3.bucket, Key=item["Key"])["Body"].read()
        for name, item in s3.objects(folder).items()
    }


def test_a_passing_model_arrives_whole_and_is_sent_once(evaluated, s3):
    record = upload(evaluated.replace(s3_prefix="/team//a/"))
    assert record.url == f"s3://{s3.bucket}/team/a/tiny-int8/" and record.bytes_sent == record.bytes
    stored, before = contents(s3, "team/a/tiny-int8"), s3.objects("")
    assert {
        name: hashlib.sha256(stored[name]).hexdigest() for name in stored.keys() - {folders.MANIFEST}
    } == record.files
    assert len(before) == len(stored) + 1  # and the note for the instructor
    assert upload(evaluated.replace(s3_prefix="team/a")).bytes_sent == 0 and s3.objects("") == before


def test_a_failing_model_goes_under_rejected_and_spares_the_good_one(evaluated, s3):
    upload(evaluated)
    good = contents(s3, "tiny-int8")
    kit.damage(Workspace(evaluated.workspace).model("tiny-int8"))
    with pytest.raises(LabError, match="changed since its verdict"):
        upload(evaluated)
    evaluate(evaluated)
    refused = kit.command("upload", *kit.flags(**evaluated.given()), check=False)
    assert refused.returncode == 1 and "rejected/tiny-int8/" in refused.stderr
    assert contents(s3, "tiny-int8") == good and folders.require_complete(s3, "rejected/tiny-int8")


def test_a_verdict_under_other_limits_does_not_count(evaluated, s3):
    with pytest.raises(LabError, match="judged with max_kl"):
        upload(evaluated.replace(max_kl=1e-9))


def test_replacing_leaves_no_stale_shard_and_touches_nothing_else(s3, tmp_path):
    put(s3, tmp_path / "old", {"a.safetensors": b"1", "b.safetensors": b"2", "config.json": b"{}"})
    put(s3, tmp_path / "sibling", {"a.safetensors": b"9"}, "model-pipeline")
    s3.client.put_object(Bucket=s3.bucket, Key="model/notes.txt", Body=b"mine")
    big = os.urandom(20 * 2**20)
    record = put(s3, tmp_path / "new", {"c.safetensors": big, "config.json": b"{}"})
    stored = contents(s3, "model")
    assert (
        stored.keys() == {"c.safetensors", "config.json", "notes.txt", folders.MANIFEST}
        and stored["c.safetensors"] == big
    )
    assert record.bytes_sent == len(big) and folders.require_complete(s3, "model-pipeline")
    assert put(s3, tmp_path / "same", {"c.safetensors": big, "config.json": b"{}"}).bytes_sent == 0


@pytest.mark.parametrize("name", ["config.json", "theirs.safetensors"])
def test_other_peoples_objects_are_never_overwritten_or_mixed_in(s3, tmp_path, name):
    s3.client.put_object(Bucket=s3.bucket, Key=f"model/{name}", Body=b"theirs")
    with pytest.raises(LabError, match="not written by shrinklab"):
        put(s3, tmp_path / "new", {"config.json": b"{}"})
    assert contents(s3) == {f"model/{name}": b"theirs"}


def test_a_shard_that_rotted_is_noticed_and_sent_again(s3, tmp_path):
    put(s3, tmp_path / "one", {"a.safetensors": b"good"})
    stamp = {STAMP: hashlib.sha256(b"good").hexdigest()}
    s3.client.put_object(Bucket=s3.bucket, Key="model/a.safetensors", Body=b"evil", Metadata=stamp)
    with pytest.raises(LabError, match="changed since its upload"):
        folders.require_complete(s3, "model")
    assert put(s3, tmp_path / "two", {"a.safetensors": b"good"}).bytes_sent == 4


def test_minio_stopping_mid_upload_loses_nothing(tmp_path, monkeypatch):
    import psutil

    monkeypatch.setattr("shrinklab.storage.lease.SECONDS", 1)
    new = {"a.safetensors": os.urandom(40 * 2**20)}
    with minio.serve(tmp_path / "minio") as s3:
        put(s3, tmp_path / "old", {"a.safetensors": b"old"})
        (server,) = [p for p in psutil.Process().children() if str(tmp_path) in " ".join(p.cmdline())]
        s3.client.meta.events.register("after-call.s3.UploadPart", lambda **_: server.kill())
        with pytest.raises(LabError, match="Cannot reach"), s3.explained():
            put(s3, tmp_path / "new", new)
    with minio.serve(tmp_path / "minio") as s3:
        assert folders.require_complete(s3, "model") and contents(s3, "model")["a.safetensors"] == b"old"
        put(s3, tmp_path / "again", new)
        assert contents(s3, "model")["a.safetensors"] == new["a.safetensors"] and not folders.unfinished_uploads(s3, "")


def test_requests_suit_an_older_store(s3, tmp_path):
    seen = []
    s3.client.meta.events.register("before-send.s3.*", lambda request, **_: seen.append(request))
    put(s3, tmp_path / "new", {"a": b"content"})
    bodies = [request for request in seen if "delete" in request.url or (request.method == "PUT" and request.body)]
    assert len(bodies) >= 3 and all("Content-MD5" in request.headers for request in bodies)
    assert not [request for request in bodies if "Expect" in request.headers]
    assert base64.b64encode(hashlib.md5(b"content").digest()) in [request.headers["Content-MD5"] for request in bodies]
    assert not [
        name for request in seen for name in request.headers if "checksum" in name.lower() or "trailer" in name.lower()
    ]


def test_connections_as_people_fill_them_in():
    typed = Connection.from_variables(
        {**KEYS, "AWS_S3_ENDPOINT": " s3.example.com/ ", "AWS_DEFAULT_REGION": " ", "AWS_S3_BUCKET": ""}
    )
    assert (typed.endpoint, typed.region, typed.bucket) == ("https://s3.example.com", None, "models")
    assert "very-secret" not in repr(typed) and Connection.from_variables({}) is None
    with pytest.raises(LabError, match="lacks AWS_ACCESS_KEY_ID"):
        Connection.from_variables({"AWS_S3_ENDPOINT": "s3.example.com"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"secret_key": "wrong-secret"}, "refuses the keys"),
        ({"access_key": "who"}, "refuses the keys"),
        ({"bucket": "absent"}, "no bucket 'absent'"),
    ],
)
def test_wrong_keys_and_buckets_are_named(evaluated, s3, monkeypatch, change, message):
    kit.attach(monkeypatch, replace(s3, **change))
    with pytest.raises(LabError, match=message) as error:
        upload(evaluated)
    assert "wrong-secret" not in str(error.value) and s3.secret_key not in str(error.value)


def test_a_self_signed_store_needs_its_ca(tmp_path):
    certificate, _ = servers.self_signed(tmp_path / "certs")
    address, log = f"127.0.0.1:{programs.free_port()}", tmp_path / "log"
    command = [
        programs.find("minio", "minio-server"),
        "server",
        tmp_path / "data",
        "--address",
        address,
        "-S",
        tmp_path / "certs",
    ]
    keys = {
        "MINIO_ROOT_USER": "user",
        "MINIO_ROOT_PASSWORD": "very-secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    variables = {**KEYS, "AWS_ACCESS_KEY_ID": "user", "AWS_S3_ENDPOINT": address}
    with programs.running(command, log, keys) as process:
        programs.wait_until(lambda: b"API:" in log.read_bytes(), process, log)
        with pytest.raises(LabError, match="AWS_CA_BUNDLE"):
            Connection.from_variables(variables).probe("")
        trusted = Connection.from_variables({**variables, "SSL_CERT_FILE": str(certificate)})
        trusted.client.create_bucket(Bucket="models")
        trusted.probe("")


def test_the_local_minio_is_private_keeps_its_data_and_stops(evaluated):
    upload(evaluated)
    with minio.connect(Workspace(evaluated.workspace)) as s3:
        assert s3.endpoint.startswith("http://127.0.0.1:") and folders.require_complete(s3, "tiny-int8").complete
    assert (evaluated.workspace / "minio" / "keys.json").stat().st_mode & 0o077 == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(s3.endpoint.rsplit(":", 1)[1])))


def test_own_text_can_come_from_s3(settings, s3):
    s3.client.put_object(Bucket=s3.bucket, Key="text/mine.txt", Body=b"My own words.")
    remote = settings.replace(calibration_data=f"s3://{s3.bucket}/text/mine.txt")
    assert kit.calibration_text(remote).rows[0]["text"] == "My own words."


FILL_THE_DISK = """
import sys
from pathlib import Path
from rigs import races
from shrinklab.errors import LabError
from shrinklab.storage import minio
from shrinklab.storage.connection import Connection
from shrinklab.storage.workspace import Workspace
root = Path(sys.argv[1])
workspace, old, large = Workspace(root / "disk/w"), races.model(root / "old"), races.model(root / "new", size=9_000_000)
with minio.connect(workspace) as s3:
    races.send(s3, old)
    for _ in range(2):
        try:
            with s3.explained():
                races.send(s3, large)
        except LabError as error:
            print(error)
        Connection.require_room = lambda *_: None  # as if something else filled the disk meanwhile
    assert races.marked_complete(s3, "model") == old.files
"""


@pytest.mark.slow
def test_a_full_disk_under_the_local_minio_is_named_and_the_old_model_survives(tmp_path):
    (tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=16m none {tmp_path}/disk && exec "$@"'
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "sh", "-c", mount, "sh", "true"]).returncode:
        pytest.skip("cannot mount a small disk")
    command = ["unshare", "-rm", "sh", "-c", mount, "sh", sys.executable, "-c", FILL_THE_DISK, tmp_path]
    early, late = subprocess.check_output(command, cwd=kit.ROOT / "tests", text=True).splitlines()
    assert "too full: this upload needs 72 MB" in early and f"holds {tmp_path}/disk/w/minio is full" in late
