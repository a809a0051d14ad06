"""A name belongs to one model: default names, finding a model by its record, and names that are taken."""

import re
import shutil

import kit
import pytest

from shrinklab import evaluate, prepare_quantization, quantize, upload
from shrinklab.api.checkpoints import matching_checkpoint
from shrinklab.api.names import named, published
from shrinklab.api.serve import served_name
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift.kserve_manifests import service_name
from shrinklab.openshift.pods import check
from shrinklab.runtime import digests
from shrinklab.storage import folders
from shrinklab.storage.workspace import Workspace

LENIENT = {"eval_tasks": "none", "max_kl": 9, "min_top1_agreement": 0, "max_perplexity_ratio": 9}


@pytest.fixture
def quick(settings):
    return settings.replace(method="rtn", **LENIENT)


def other_weights(folder, tiny):
    kit.damage(shutil.copytree(tiny(), folder, dirs_exist_ok=True), "down_proj")
    return folder


def models(settings):
    return digests.of_folder(settings.workspace / "models")


def publish(settings):
    quantize(settings)
    evaluate(settings)
    return upload(settings)


def test_default_names_keep_bases_apart_also_on_a_cluster():
    bases = [
        *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
        "unsloth/SmolLM2-135M-Instruct",
        *("./acme-support", "./acme-billing", "./run1/final", "./run2/final", "./smollm2", "./模型", "./模"),
        *("s3://b/run1/final", "s3://b/run2/final/", f"o/{'long' * 20}-a", f"o/{'long' * 20}-b"),
    ]
    runs = [Settings.of(model_id=base) for base in bases] + [Settings.of(model_revision="v2")]
    runs += [Settings.of(kv_cache="fp8"), Settings.of(ignore="re:.*down_proj")]
    names = [run.output_path for run in runs] + [served_name(run, "base") for run in runs[:-2]]
    services = {service_name(name, "lab-1") for name in names}
    assert len(services) == len(names) and all(re.fullmatch(r"[a-z][a-z0-9-]{0,28}[a-z0-9]", s) for s in services)
    assert names[0] == "smollm2-int8" and re.fullmatch("smollm2-360m-instruct-[0-9a-f]{4}-int8", names[1])


def test_every_spelling_of_one_address_gives_one_name(tmp_path, monkeypatch):
    (tmp_path / "final").mkdir()
    monkeypatch.chdir(tmp_path)
    for spellings in (
        ["final", "./final/", tmp_path / "final"],
        ["Acme/Model", "acme/model"],
        ["s3://b/m", "s3://b/m/"],
    ):
        assert len({Settings.of(model_id=spelling).output_path for spelling in spellings}) == 1


@pytest.mark.slow
def test_two_bases_with_one_folder_name_are_both_kept_on_disk_and_in_s3(quick, s3, tiny, tmp_path):
    first = quick.replace(model_id=shutil.copytree(tiny(), tmp_path / "run1" / "final"))
    second = quick.replace(model_id=other_weights(tmp_path / "run2" / "final", tiny))
    stored = [publish(first), publish(second.replace(workspace=tmp_path / "elsewhere"))]
    quantize(second)
    assert all(folders.require_complete(s3, each.folder).digests == each.files for each in stored)
    assert [digests.of_folder(Workspace(quick.workspace).model(each.output_path)) for each in stored] == [
        each.files for each in stored
    ]


@pytest.mark.slow
def test_a_folder_that_was_trained_further_is_another_base(quick, s3, tiny, tmp_path):
    quick = quick.replace(model_id=shutil.copytree(tiny(), tmp_path / "final"))
    before = publish(quick)
    other_weights(tmp_path / "final", tiny)
    after = quantize(quick)
    assert named(quick).output_path == after.output_path != before.output_path
    assert digests.of_folder(Workspace(quick.workspace).model(before.output_path)) == before.files
    assert prepare_quantization(quick, workspace=tmp_path / "elsewhere").name == after.output_path


@pytest.mark.parametrize(
    "change", [{"quantization_type": "fp8"}, {"kv_cache": "fp8"}, {"model_id": "nobody/never-fetched"}, "weights"]
)
@pytest.mark.parametrize("where", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_taken_name_is_refused_before_any_work(evaluated, s3, tiny, tmp_path, change, where):
    change = {"model_id": other_weights(tmp_path / "other", tiny)} if change == "weights" else change
    if where == "s3":
        upload(evaluated)
        change = change | {"workspace": tmp_path / "elsewhere"}
    with pytest.raises(LabError, match="is taken.*Choose another output_path") as refusal:
        prepare_quantization(evaluated, output_path="tiny-int8", **change)
    assert "overwrite" not in str(refusal.value) and not (tmp_path / "elsewhere" / "models").exists()


@pytest.mark.slow
def test_overwrite_gives_a_name_away_and_another_method_needs_none(evaluated):
    assert quantize(evaluated, method="rtn").output_path == "tiny-int8"
    given = quantize(evaluated, output_path="tiny-int8", quantization_type="fp8", method="rtn", overwrite=True)
    assert given.plan.variant == "fp8" and named(evaluated.replace(quantization_type="fp8")).output_path == "tiny-int8"


@pytest.mark.slow
def test_later_stages_open_the_model_that_quantize_reused(evaluated):
    quantize(evaluated, method="rtn", output_path="rounded")  # it read no text, so no seed contradicts it
    reseeded = evaluated.replace(seed=1)
    assert quantize(reseeded).output_path == "tiny-int8" == named(reseeded).output_path


@pytest.mark.slow
def test_a_name_that_is_taken_during_the_run_is_not_replaced(quick):
    job = prepare_quantization(quick, output_path="shared")
    first = quantize(quick, output_path="shared", quantization_type="fp8")
    with pytest.raises(LabError, match="is taken"):
        job.run()
    assert digests.of_folder(first.path) == first.files


def test_a_name_is_still_taken_after_a_save_was_killed_half_way(evaluated):
    folder = Workspace(evaluated.workspace).model("tiny-int8")
    folder.rename(folder.with_name(".tiny-int8.shrinklab-old"))
    with pytest.raises(LabError, match="is taken"):
        prepare_quantization(evaluated, output_path="tiny-int8", quantization_type="fp8")


def test_following_the_advice_on_a_models_other_type_replaces_nothing(evaluated):
    mixed_up, before = evaluated.replace(output_path="tiny-int8", quantization_type="fp8"), models(evaluated)
    with pytest.raises(LabError, match="made with quantization_type int8.*output_path of its own"):
        evaluate(mixed_up)
    with pytest.raises(LabError, match="is taken"):
        quantize(mixed_up)
    assert models(evaluated) == before


@pytest.mark.slow
def test_a_model_that_the_user_named_is_found_and_reused_but_replaced_only_by_name(quick, tiny, tmp_path):
    mine = quantize(quick, output_path="keeper")
    shutil.copytree(mine.path, mine.path.with_name("my-backup"))
    assert quantize(quick) == mine
    assert evaluate(quick, model_id=shutil.copytree(tiny(), tmp_path / "moved")).output_path == "keeper"
    other = quantize(quick, observer="mse")
    assert other.output_path == quick.output_path and digests.of_folder(mine.path) == mine.files
    assert [named(quick.replace(observer=o)).output_path for o in (None, "minmax")] == [other.output_path, "keeper"]
    assert check.for_pipeline(named(quick.replace(observer="minmax"))).output_path == f"{quick.output_path}-pipeline"


def test_a_seed_that_drew_the_same_tokens_is_no_other_model(evaluated):
    assert quantize(evaluated, seed=1).calibration.seed == 0
    assert matching_checkpoint(named(evaluated.replace(seed=1)), Workspace(evaluated.workspace)).calibration.seed == 0
    with pytest.raises(LabError, match="made with seed 0"):
        evaluate(evaluated, seed=2)


def test_a_model_that_only_the_bucket_has_is_found_by_its_manifest(evaluated, s3, tmp_path):
    upload(evaluated)
    assert published(evaluated.replace(workspace=tmp_path / "new")).output_path == "tiny-int8"


def test_quantizing_starts_no_minio_and_needs_no_bucket(settings, monkeypatch, store):
    prepare_quantization(settings, method="rtn")
    assert not (settings.workspace / "minio").exists()
    kit.attach(monkeypatch, store.with_bucket("absent"))
    assert prepare_quantization(settings, method="rtn").name == settings.output_path
