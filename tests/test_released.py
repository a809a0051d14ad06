"""What the last release stored, and what its docs promised, still work. That release's own code writes the files."""

import io
import json
import os
import re
import shutil
import subprocess
import tarfile
from dataclasses import replace
from types import SimpleNamespace

import kit
import pytest
from conftest import SMALL

import shrinklab
from benchmarks import scripted
from shrinklab import cli
from shrinklab.api.names import named, published
from shrinklab.classroom import prefetch, roster
from shrinklab.classroom.reset import reset
from shrinklab.classroom.status import status
from shrinklab.config.settings import GROUP_OF, Settings
from shrinklab.report import page, plots
from shrinklab.runtime import digests
from shrinklab.runtime import kit as own
from shrinklab.storage import folders
from shrinklab.storage.workspace import Workspace

FORMAT_1 = "1ecb9f0"
HAS_HISTORY = subprocess.run(["git", "cat-file", "-e", FORMAT_1], cwd=kit.ROOT, capture_output=True).returncode == 0
pytestmark = pytest.mark.skipif(not HAS_HISTORY and not os.environ.get("CI"), reason="this clone lacks git's history")
RUN_EACH = """
import contextlib, json, sys
import shrinklab.core  # which only the release has
from shrinklab.cli import main
for words in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit):  # a failing verdict exits
        main(words)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", FORMAT_1], cwd=kit.ROOT))) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def _written(release, store, tiny, tmp_path_factory):
    s3, root = replace(store, bucket="released"), tmp_path_factory.mktemp("written")
    s3.client.create_bucket(Bucket=s3.bucket)
    settings = Settings.of(**SMALL, workspace=root / "w", model_id=tiny(), qa_model_id=tiny(), s3_prefix="lab")
    failing = kit.flags(quantization_type="int4", method="rtn", max_kl=1e-9)
    with scripted.serving() as url:
        load = kit.flags(endpoint=url, users=1, rates=4, load_seconds=1, warmup_seconds=0, output_tokens=2)
        commands = [
            ["prefetch", *kit.flags(prefetched="s3://released/prefetched")],
            *([stage, *failing] for stage in ("quantize", "evaluate", "upload")),
            ["tune", *kit.flags(max_trials=1)],
            ["load-test", *load],
            ["evaluate"],
            ["upload"],
        ]
        words = json.dumps([[*command, *kit.flags(**settings.given())] for command in commands])
        kit.python(RUN_EACH, words, env=s3.variables() | {"PYTHONPATH": str(release / "helpers")}, cwd=root)
    return SimpleNamespace(s3=s3, settings=settings)


@pytest.fixture
def old(_written, s3, tmp_path):
    """Copies of the release's bucket and workspace."""
    for key in _written.s3.objects(""):
        s3.client.copy_object(Bucket=s3.bucket, Key=key, CopySource={"Bucket": _written.s3.bucket, "Key": key})
    copy = shutil.copytree(_written.settings.workspace, tmp_path / "w")
    return SimpleNamespace(s3=s3, settings=_written.settings.replace(workspace=copy), workspace=Workspace(copy))


def lost(stored, read, where=""):
    """List the places at which a value of the stored JSON is missing from what was read, or differs."""
    if isinstance(stored, dict):
        return [
            place
            for key, value in stored.items()
            if key != "format"
            for place in lost(value, (read or {}).get(key, "missing"), f"{where}/{key}")
        ]
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return [place for old, new in zip(stored, read, strict=True) for place in lost(old, new, where)]
    return [] if stored == read else [where]


@pytest.mark.slow
def test_every_record_and_manifest_opens_with_nothing_lost(old):
    paths = sorted(old.workspace.root.glob("records/*/*.json"))
    assert len(paths) == 8
    for path in paths:
        record = page.current_records(path.parent.name, old.workspace)[path.stem]
        assert lost(json.loads(path.read_text()), record.model_dump(mode="json")) == []
    keys = [key for key in old.s3.objects("") if key.endswith(folders.MANIFEST)]
    assert len(keys) == 7
    for key in keys:
        stored = json.loads(old.s3.client.get_object(Bucket=old.s3.bucket, Key=key)["Body"].read())
        assert lost(stored, folders.require_complete(old.s3, key.rpartition("/")[0]).model_dump(mode="json")) == []
    assert page.html("tiny-int8", old.workspace, plots.for_report).count("<img") == 4


@pytest.mark.slow
def test_stored_work_is_reused_and_stored_verdicts_stand(old, tmp_path):
    before, records = digests.of_folder(old.workspace.root / "models"), page.current_records("tiny-int8", old.workspace)
    # The release also searched `observer`, which has no effect here. So this is a new search, beside the stored one.
    (study,) = old.workspace.root.glob("records/*/tune/*.db")
    (trial,), (stored,) = shrinklab.tune(old.settings, max_trials=1).trials, records["tune"].trials
    assert stored.parameters.keys() - trial.parameters.keys() == {"observer"} and study.exists()
    assert trial.metrics["kl"] == pytest.approx(stored.metrics["kl"])
    passed, failed = (shrinklab.upload(old.settings, quantization_type=scheme) for scheme in ("int8", "int4"))
    assert (passed.verdict.outcome, passed.verdict.tasks, passed.bytes_sent) == ("pass", ["shrinklab_quiz"], 0)
    assert (failed.verdict.outcome, failed.folder, failed.bytes_sent) == ("fail", "lab/rejected/tiny-int4", 0)
    again = shrinklab.evaluate(old.settings)
    assert again.base_reused and again.closeness == records["evaluate"].closeness
    reworded = {"finding"}
    assert [score.model_dump(exclude=reworded) for score in again.scores] == [
        score.model_dump(exclude=reworded) for score in records["evaluate"].scores
    ]
    assert shrinklab.export(tmp_path / "m.gguf", old.settings).weights == "Q8_0"
    assert digests.of_folder(old.workspace.root / "models") == before
    assert shrinklab.quantize(old.settings).seconds == records["quantize"].seconds


@pytest.mark.slow
def test_the_instructors_commands_know_the_releases_files(old, tmp_path):
    attendees = [roster.Attendee("a", "", "", "lab")]
    (row,) = status(old.settings, attendees)
    assert row.stage == "upload" and row.verdict in ("pass", "FAIL")
    (listed,) = reset(old.settings, attendees, really=False)
    assert set(listed.items) == {f"s3://{old.s3.bucket}/lab/{name}" for name in old.s3.objects("lab")}
    late = old.settings.replace(workspace=tmp_path / "late", prefetched="s3://released/prefetched", s3_prefix="late")
    assert prefetch.catch_up(late, "06").done == "download, quantize, evaluate, upload"
    assert (
        folders.require_complete(old.s3, f"late/{late.output_path}").digests
        == folders.require_complete(old.s3, "lab/tiny-int8").digests
    )


@pytest.mark.slow
def test_the_releases_models_keep_their_names_and_are_found(old, _written, tmp_path):
    assert old.settings.output_path != "tiny-int8"
    names = [named(old.settings.replace(quantization_type=scheme)).output_path for scheme in ("int8", "int4")]
    assert names == ["tiny-int8", "tiny-int4"]
    assert shrinklab.quantize(old.settings, method="rtn").output_path == "tiny-int8"
    with pytest.raises(shrinklab.LabError, match="is taken"):
        shrinklab.quantize(old.settings, output_path="tiny-int4")
    with pytest.MonkeyPatch.context() as patch:  # the release's own bucket, from a new workspace
        kit.attach(patch, _written.s3)
        fresh = old.settings.replace(workspace=tmp_path / "new")
        assert published(fresh).output_path == "tiny-int8"
        assert shrinklab.prepare_quantization(fresh, method="rtn").name == "tiny-int8"
        with pytest.raises(shrinklab.LabError, match="is taken"):
            shrinklab.quantize(fresh, output_path="tiny-int8", quantization_type="fp8")


@pytest.mark.slow
def test_reset_clears_the_releases_workspace_and_leaves_the_users_files(old, tmp_path, monkeypatch):
    monkeypatch.setattr(own, "ROOT", tmp_path)  # a reset puts the checkout's notebooks back
    root = old.workspace.root
    backup = shutil.copytree(root / "models" / "tiny-int8", root / "models" / "my-backup")
    (root / "logs" / "mine.log").write_text("mine")
    (row,) = reset(old.settings, None, really=True, files_only=True)
    assert sorted(line.partition(": ")[0] for line in row.left) == [
        str(path) for path in (root / "base", root / "logs" / "mine.log", backup)
    ]
    assert not row.problems and not list(root.glob("records/*")) and list(root.glob("models/*")) == [backup]


def test_the_settings_in_the_releases_docs_keep_their_names_defaults_and_choices(release):
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*?) \| (.*) \|$", (release / "docs/settings.md").read_text(), re.M)
    assert len(rows) == 73 and {name for name, *_ in rows} <= GROUP_OF.keys()
    for name, workshop, quick, meaning in rows:
        for profile, default in (("workshop", workshop), ("quick", quick or workshop)):
            if (name, profile) == ("num_fewshot", "workshop"):  # now the task's own, which for GSM8K is the same 5
                continue
            documented = Settings.of(**{"profile": profile, name: default.strip("`")})
            assert documented.values() == Settings.of(profile=profile).values(), name
        for choice in re.findall(r"`(.*?)`", "".join(re.findall(r"\((`.*`)\)$", meaning))):
            assert Settings.of(**{name: choice}).values()[name] == choice


def test_the_commands_and_the_import_in_the_releases_docs_work(release):
    text = "".join(path.read_text() for path in release.rglob("*.md"))
    shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.S))
    lines = re.findall(r"^(?:\.venv/bin/)?shrinklab ([a-z][^#\n]*)", shell, re.M)
    assert len(lines) > 20
    for line in lines:
        Settings.of(**dict(cli.parser().parse_args(line.split()).p))
    targets = [set(re.findall(r"^([a-z]+):", (root / "Makefile").read_text(), re.M)) for root in (release, kit.ROOT)]
    assert targets[0] <= targets[1]
    assert all(
        (kit.ROOT / f"{module.replace('.', '/')}.py").exists() for module in re.findall(r"-m (benchmarks\.\w+)", shell)
    )
    exec(*re.findall(r"^from shrinklab.*", text, re.M))
