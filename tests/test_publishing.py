"""A name in S3 belongs to one model, and all that uses a model follows the latest verdict on its exact files."""

import json
import shutil

import kit
import pytest
from rigs import races

import shrinklab
from shrinklab import evaluate, quantize, upload
from shrinklab.api.deploy import stored_model
from shrinklab.errors import LabError, VerdictFailed
from shrinklab.records.storage import Manifest
from shrinklab.report import page, plots
from shrinklab.runtime import digests
from shrinklab.runtime.kit import BUNDLED
from shrinklab.storage import folders, minio, stored_models
from shrinklab.storage import upload as stage
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace

FAIL = races.PASS.replace(verdict=races.PASS.verdict.replace(outcome="fail"))


def edit_manifest(s3, folder, **changes):
    key = f"{folder}/{folders.MANIFEST}"
    stored = s3.client.get_object(Bucket=s3.bucket, Key=key)
    body = json.dumps(json.load(stored["Body"]) | changes).encode()
    s3.client.put_object(Bucket=s3.bucket, Key=key, Body=body, Metadata=stored["Metadata"])


@pytest.mark.parametrize("other", ["base", "type", "variant"])
def test_another_model_cannot_take_a_name_and_with_overwrite_must_pass_first(s3, tmp_path, other):
    first, workspace = races.model(tmp_path / "first"), Workspace(tmp_path / "w")
    second = races.model(tmp_path / "second", base="two" if other == "base" else "one")
    changes = {"base": {}, "type": {"quantization_type": "fp8"}, "variant": {"kv_cache": "fp8"}}[other]
    second = second.replace(plan=second.plan.replace(**changes))
    races.send(s3, first)
    before = s3.objects("")
    for judgement in (races.PASS, FAIL):
        with pytest.raises(LabError, match="model/ is taken: it holds one as int8"):
            stage.upload(second, judgement, s3, "", False, workspace)
    assert s3.objects("") == before
    assert stage.upload(second, FAIL, s3, "", True, workspace).folder == "rejected/model"
    with pytest.raises(LabError, match="rejected/model/ is taken"):
        stage.upload(races.model(tmp_path / "third"), FAIL, s3, "", False, workspace)
    assert races.marked_complete(s3, "model") == first.files
    races.send(s3, second, overwrite=True)
    assert races.marked_complete(s3, "model") == second.files


def test_a_manifest_that_names_no_base_still_keeps_its_name(evaluated, s3, tmp_path):
    digest = upload(evaluated) and folders.read_manifest(s3, "tiny-int8").base.digest
    edit_manifest(s3, "tiny-int8", format=1, base=None, judged_at=None)
    assert stored_models.find_all(s3, "")["tiny-int8"].base.digest == digest
    with pytest.raises(LabError, match="another base"):
        races.send(s3, races.model(tmp_path / "other").replace(output_path="tiny-int8"))
    assert upload(evaluated).bytes_sent == 0


def test_base_models_keep_apart_and_no_model_replaces_one(settings, s3, tmp_path, tiny):
    own = settings.replace(model_id=shutil.copytree(tiny(), tmp_path / "acme-support"))
    first = stored_model(own, "base")
    with pytest.raises(LabError, match="unquantized"):
        races.send(s3, races.model(tmp_path / "other").replace(output_path=first.folder))
    folders.put(s3, tiny(), first.files, "old/acme-base", Manifest(kind="base"))
    assert stored_model(own.replace(s3_prefix="old"), "base").folder == "old/acme-base"
    kit.damage(tmp_path / "acme-support", "down_proj")
    assert stored_model(own, "base").folder != first.folder
    assert races.marked_complete(s3, first.folder) == first.files


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"eval_tasks": "gsm8k"}, "eval_tasks shrinklab_quiz, not gsm8k"),
        ({"eval_limit": 50}, "eval_limit 12, not 50"),
        ({"num_fewshot": 2}, "num_fewshot auto, not 2"),
        ({"heldout_data": BUNDLED / "quiz.jsonl"}, "other held-out text"),
        ({"num_heldout_samples": 9}, "num_heldout_samples"),
        ({"max_kl": 1e-9}, "max_kl"),
    ],
)
def test_a_verdict_covers_only_what_it_was_made_with(evaluated, s3, tmp_path, asked, message):
    with pytest.raises(LabError, match=f"was judged with {message}"):
        upload(evaluated.replace(**asked))
    assert not s3.objects("")
    upload(evaluated.replace(eval_tasks="none"))
    with pytest.raises(LabError, match=f"was judged with {message}"):
        stored_model(evaluated.replace(workspace=tmp_path / "fresh", output_path="tiny-int8", **asked), "quantized")


@pytest.mark.slow
def test_a_pass_with_no_task_or_on_other_text_is_not_stored_as_one_with_them(evaluated, s3, tmp_path):
    mine = shutil.copy(BUNDLED / "heldout.jsonl", tmp_path / "mine.jsonl")
    evaluate(evaluated, eval_tasks="none", heldout_data=mine)
    with pytest.raises(LabError, match="judged with eval_tasks none, not gsm8k"):
        upload(evaluated, eval_tasks="gsm8k")
    assert upload(evaluated, heldout_data=shutil.copy(mine, tmp_path / "copy.jsonl"), eval_limit=7).verdict.passed
    mine.write_text('{"text": "Something else."}\n')
    with pytest.raises(LabError, match="other held-out text"):
        upload(evaluated, heldout_data=mine)


@pytest.mark.slow
def test_a_format_1_pass_stands_until_other_questions_are_asked_for(evaluated, s3):
    path = Workspace(evaluated.workspace).record_path("tiny-int8", "evaluate")
    kit.edit_json(path, format=1, created_at=None, verdict=json.loads(path.read_text())["verdict"] | {"made_with": {}})
    assert upload(evaluated).verdict.passed
    for asked, message in (({"eval_limit": 100}, "12 questions of shrinklab_quiz, not 60"), ({"num_fewshot": 3}, "3")):
        with pytest.raises(LabError, match=message):
            upload(evaluated, **asked)


@pytest.mark.slow
def test_a_later_fail_reaches_everything_and_a_later_pass_publishes_again(evaluated, s3, tmp_path, capsys):
    workspace, files = Workspace(evaluated.workspace), upload(evaluated, s3_prefix="team").files
    upload(evaluated)
    report, before = page.write("tiny-int8", workspace, plots.for_report), s3.objects("tiny-int8")
    assert "tiny-int8: pass" in report.read_text()

    evaluate(evaluated, max_kl=1e-9)
    assert "tiny-int8: FAIL" in report.read_text() and "withdrawn" in report.read_text()
    for folder in ("tiny-int8", "team/tiny-int8"):
        assert races.marked_complete(s3, folder) is None and "config.json" not in s3.objects(folder)
    assert s3.objects("tiny-int8")["model.safetensors"] == before["model.safetensors"]
    with pytest.raises(LabError, match="withdrawn, since its latest verdict is fail"):
        stored_model(evaluated, "quantized")
    record = upload(evaluated)
    assert (record.folder, record.withdrawn) == ("rejected/tiny-int8", [s3.url("tiny-int8")])
    assert shrinklab.export(tmp_path / "m.gguf", evaluated).verdict.startswith("fail. kl is")
    assert "Verdict on tiny-int8: fail" in capsys.readouterr().err

    evaluate(evaluated)
    assert races.marked_complete(s3, "tiny-int8") == races.marked_complete(s3, "team/tiny-int8") == files
    assert stored_model(evaluated, "quantized").files == files and "tiny-int8: pass" in report.read_text()


@pytest.mark.slow
def test_an_earlier_pass_in_another_workspace_does_not_publish_again(evaluated, s3, tmp_path):
    upload(evaluated)
    other = evaluated.replace(workspace=shutil.copytree(evaluated.workspace, tmp_path / "other"))
    assert evaluate(other, num_heldout_samples=2).verdict.outcome == "inconclusive"
    record = upload(evaluated, num_heldout_samples=None)
    assert (record.verdict.outcome, record.folder) == ("inconclusive", "rejected/tiny-int8")
    assert races.marked_complete(s3, "tiny-int8") is None
    html = page.html("tiny-int8", Workspace(evaluated.workspace))
    assert "INCONCLUSIVE" in html and "tiny-int8: pass" not in html


@pytest.mark.slow
def test_a_fail_that_could_not_reach_the_bucket_still_stops_a_deployment(evaluated, s3, monkeypatch, capsys):
    upload(evaluated)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "expired-key")
        evaluate(evaluated, max_kl=1e-9)
    assert "bucket does not have this verdict" in capsys.readouterr().err and races.marked_complete(s3, "tiny-int8")
    with pytest.raises(VerdictFailed):
        stored_model(evaluated, "quantized")
    assert upload(evaluated).withdrawn and races.marked_complete(s3, "tiny-int8") is None


@pytest.mark.slow
def test_the_workspaces_own_minio_follows_the_verdict_too(evaluated):
    upload(evaluated)
    for limit, published in ((1e-9, False), (None, True)):
        evaluate(evaluated, max_kl=limit)
        with minio.connect(Workspace(evaluated.workspace)) as s3:
            assert bool(races.marked_complete(s3, "tiny-int8")) == published


@pytest.mark.slow
def test_a_failing_successor_withdraws_nothing(evaluated, s3):
    files = upload(evaluated).files
    quantize(newer := evaluated.replace(method="rtn", output_path="tiny-int8"))
    evaluate(newer, max_kl=1e-9)
    assert not upload(newer).withdrawn and stored_model(newer, "quantized").files == files


def test_changed_files_have_no_verdict(evaluated, tmp_path):
    workspace = Workspace(evaluated.workspace)
    kit.damage(workspace.model("tiny-int8"))
    assert "no verdict" in (html := page.html("tiny-int8", workspace)) and "tiny-int8: pass" not in html
    assert shrinklab.export(tmp_path / "m.gguf", evaluated).verdict.startswith("none. The files of tiny-int8 have")


def test_local_serve_says_the_verdict(evaluated, monkeypatch, capsys):
    monkeypatch.setattr("shrinklab.serving.stage.serve", lambda checkpoint, *_: checkpoint.output_path)
    Workspace(evaluated.workspace).record_path("tiny-int8", "evaluate").unlink()
    assert shrinklab.serve(evaluated) == "tiny-int8" and "Verdict on tiny-int8: none" in capsys.readouterr().err


def test_a_file_added_to_a_prefetch_cache_on_disk_is_not_lost(tmp_path):
    source, cache = races.model(tmp_path / "m").path, PrefetchCache(str(tmp_path / "cache"), Workspace(tmp_path / "w"))
    cache.put("model", source, digests.of_folder(source))
    (tmp_path / "cache" / "model" / "notes.txt").touch()
    with pytest.raises(LabError, match="notes.txt is not the kit's"):
        cache.put("model", source, digests.of_folder(source))
