import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest
import servers
from huggingface_hub import constants

from shrinklab import check, download
from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.models.download import paths
from shrinklab.records.storage import Manifest
from shrinklab.runtime import digests
from shrinklab.storage import folders
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace
from shrinklab.workflows import preflight

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(tiny, monkeypatch):
    """A Hub on loopback, which the real client talks to."""
    files = {path.name: path.read_bytes() for path in tiny(shard="100KB").iterdir()}
    extras = dict.fromkeys(
        ["pytorch_model.bin", "modeling.py", "onnx/config.json", "consolidated.safetensors"], b"unwanted"
    )
    state = SimpleNamespace(files=files | extras, wanted=set(files), fetched=[], refusal=None, lost=None, corrupt=False)

    class Hub(servers.Handler):
        def do_GET(self):
            name = self.path.split("/", 5)[-1]
            if self.path.startswith("/api/") and not (state.refusal and state.refusal[1] != "GatedRepo"):
                listed = [{"rfilename": name} for name in state.files]
                return self.reply({"id": "owner/tiny", "sha": COMMIT, "siblings": listed})
            if state.refusal or (name == state.lost and self.command == "GET"):
                status, code = state.refusal or (400, "")
                return self.reply({}, status, X_Error_Code=code)
            if self.command == "HEAD":
                return self.reply(
                    state.files[name], ETag=hashlib.sha256(state.files[name]).hexdigest(), X_Repo_Commit=COMMIT
                )
            start = int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
            state.fetched.append((name, start))
            content = state.files[name][start:]
            self.reply(
                content[::-1] if state.corrupt and name.endswith(".safetensors") else content, 206 if start else 200
            )

        do_HEAD = do_GET

    with servers.serving(Hub) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        yield state


@pytest.fixture
def remote(settings):
    return settings.replace(model_id="owner/tiny")


def test_only_the_needed_files_are_fetched_once(hub, remote):
    record = download(remote)
    assert record.revision == COMMIT
    assert sorted(name for name, _ in hub.fetched) == sorted(hub.wanted)
    hub.refusal = (429, "")
    assert download(remote) == record


def test_a_download_resumes_inside_a_file(hub, remote):
    shard = hub.lost = max(name for name in hub.wanted if name.endswith(".safetensors"))
    with pytest.raises(LabError):
        download(remote)
    (paths(remote.model, Workspace(remote.workspace))[0] / f".{COMMIT}" / shard).write_bytes(hub.files[shard][:1000])
    hub.lost, hub.fetched = None, []
    assert (download(remote).path / shard).read_bytes() == hub.files[shard]
    assert hub.fetched == [(shard, 1000)]


def test_damage_on_the_way_or_on_disk_is_caught(hub, remote):
    hub.corrupt = True
    with pytest.raises(LabError, match="arrived damaged"):
        download(remote)
    hub.corrupt = False
    record = download(remote)
    model_folder.weight_files(record.path)[0].write_bytes(b"cut")
    assert download(remote).digest == record.digest


def test_fetching_again_keeps_the_users_edits_and_files(hub, remote):
    folder = download(remote).path
    (folder / "notes.txt").write_text("my notes")
    (folder / "chat_template.jinja").write_text("my template")
    assert (download(remote).path / "chat_template.jinja").read_bytes() == hub.files["chat_template.jinja"]
    kept = {path.read_bytes() for path in remote.workspace.rglob("*") if path.is_file()}
    assert {b"my notes", b"my template"} <= kept


def test_a_download_neither_empties_nor_fills_a_linked_folder(hub, remote, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "config.json").write_text("mine")
    workspace = Workspace(remote.workspace)
    workspace.folder("base")
    paths(remote.model, workspace)[0].symlink_to(elsewhere)
    download(remote)
    assert [path.read_text() for path in elsewhere.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("refusal", "message"),
    [((403, "GatedRepo"), "is gated"), ((404, "RepoNotFound"), "not a folder or a Hub model"), ((429, ""), "prefetch")],
)
def test_each_refusal_gets_one_line(hub, remote, refusal, message):
    hub.refusal = refusal
    workspace = Workspace(remote.workspace)
    for stage in (
        download,
        lambda settings: preflight.model_size(settings.model, workspace, PrefetchCache("", workspace)),
    ):
        with pytest.raises(LabError, match=message) as error:
            stage(remote)
        assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "remote code"),
        ({"quantization_config": {}}, "already quantized"),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights(hub, remote, change, message):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    with pytest.raises(LabError, match=message):
        download(remote)
    assert not [name for name, _ in hub.fetched if name.endswith(".safetensors")]


def test_pickled_and_truncated_weights_are_refused(settings, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "copy")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(LabError, match="cut short"):
        download(settings.replace(model_id=folder))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(LabError, match="pickled"):
        download(settings.replace(model_id=folder))


def test_a_model_in_s3_is_the_same_model_and_a_corrupt_shard_is_named(settings, tiny, s3):
    folders.put(s3, tiny(), digests.of_folder(tiny()), "base", Manifest())
    folders.put(s3, tiny("qwen2"), digests.of_folder(tiny("qwen2")), "base-other", Manifest())
    stored = settings.replace(model_id=f"s3://{s3.bucket}/base")
    assert download(stored).digest == download(settings).digest
    s3.client.put_object(Bucket=s3.bucket, Key="base/model.safetensors", Body=b"rot")
    with pytest.raises(LabError, match="model.safetensors is corrupt"):
        download(stored)


def test_the_check_passes_on_a_local_minio_and_leaves_nothing(settings):
    record = check(settings)
    assert record.ready and [line.check for line in record.lines if line.passed] == [
        "Versions", "Model", "Data", "Disk", "Memory", "GPU", "S3",
    ]  # fmt: skip
    assert not list((settings.workspace / "minio" / "data" / "models").rglob("xl.meta"))


def test_the_check_reports_every_failure_and_stops_only_for_blocking_ones(settings, s3, monkeypatch):
    slow = check(settings.replace(profile="workshop", calibration_data="bundled", eval_tasks="none"))
    assert slow.ready and [line.check for line in slow.lines if not line.passed] == ["GPU"]
    monkeypatch.setenv("AWS_S3_BUCKET", "absent")
    with pytest.raises(LabError, match="Data: There is no file.*S3: .*no bucket 'absent'"):
        check(settings.replace(calibration_data="absent.txt")).require_ready()


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((7, 0), "no no no"), ((8, 0), "yes yes weights only"), ((8, 9), "yes yes yes"), ((12, 0), "no yes yes")],
)
def test_the_check_knows_what_each_gpu_serves(capability, expected):
    assert " ".join(SCHEMES[name].served_on(capability) for name in ("int8", "int4", "fp8")) == expected


def test_the_description_adds_up(settings, tiny):
    record = download(settings)
    assert record.bytes == 2 * record.parameters == sum(record.bytes_by_part.values())
    assert record.group_sizes == [64, 32, 16]
