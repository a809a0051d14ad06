"""Only a finished run is saved, whole and finite, and a setting with no effect is named and not recorded."""

import json
import shutil
from contextlib import suppress

import kit
import pytest
import torch
from llmcompressor import oneshot
from safetensors.torch import load_file, save_file

from shrinklab import evaluate, prepare_quantization, quantize
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.runtime import digests
from shrinklab.storage.workspace import Workspace


def call_oneshot(job, recipe):
    oneshot(model=job.model, processor=job.tokenizer, dataset=job.dataset, recipe=recipe, pipeline=job.pipeline)


def run(job):
    job.load()
    with job.running(recipe := job.recipe()):
        call_oneshot(job, recipe)


def stop_at_the_last_block(job, error):
    def stop(*_):
        raise error

    job.model.model.layers[-1].register_forward_pre_hook(stop)


def interrupted(job):
    job.load()
    stop_at_the_last_block(job, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt), job.running(recipe := job.recipe()):
        call_oneshot(job, recipe)


def with_the_error_swallowed(job):
    job.load()
    stop_at_the_last_block(job, OSError)
    with pytest.raises(LabError, match="did not finish"), job.running(), suppress(OSError, RuntimeError):
        call_oneshot(job, job.recipe())


def only_loaded(job):
    job.load()


def run_again_outside_the_block(job):
    stop_at_the_last_block(job, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        call_oneshot(job, job.recipe())


@pytest.mark.parametrize(
    "second_try", [interrupted, with_the_error_swallowed, only_loaded, run_again_outside_the_block]
)
def test_an_unfinished_run_is_not_saved_and_the_last_good_checkpoint_stays(settings, second_try):
    job = prepare_quantization(settings.replace(method="rtn", quantization_type="nvfp4", num_calibration_samples=8))
    run(job)
    good = quantize(settings.replace(method="rtn", quantization_type="nvfp4", num_calibration_samples=9))
    if second_try is run_again_outside_the_block:
        run(job)
    second_try(job)
    with pytest.raises(LabError, match="no finished run to save"):
        job.save()
    assert digests.of_folder(job.folder) == good.files


def test_a_used_recipe_is_refused_with_advice_that_works(settings):
    job = prepare_quantization(settings.replace(method="rtn"))
    job.load()
    with job.running(used := job.recipe()):
        call_oneshot(job, used)
    job.load()
    with pytest.raises(LabError, match=r"every cell again from the one with job.load\(\)"), job.running(used):
        pass
    run(job)
    assert job.save().plan.method == "rtn"


def test_a_job_saves_its_own_recipe_after_another_job_has_run(settings):
    first, second = (
        prepare_quantization(settings.replace(method="rtn", quantization_type=t)) for t in ("int8", "int4")
    )
    run(first)
    run(second)
    assert "num_bits: 4" not in (first.save().path / "recipe.yaml").read_text()


@pytest.mark.parametrize(
    ("dtype", "tensor", "value"),
    [
        ("bfloat16", "mlp.up_proj.weight", torch.nan),
        ("bfloat16", "mlp.up_proj.weight_scale", torch.inf),
        ("float16", "input_layernorm.weight", 1e6),
    ],
)
def test_a_result_that_is_not_finite_in_the_checkpoints_dtype_is_not_saved(settings, tiny, dtype, tensor, value):
    good = quantize(settings := settings.replace(method="rtn", model_id=tiny(dtype=dtype)))
    run(job := prepare_quantization(settings))
    job.model.get_parameter(f"model.layers.1.{tensor}").data.view(-1)[0] = value
    with pytest.raises(LabError, match=f"layers.1.{tensor} with values that are not finite"):
        job.save()
    assert digests.of_folder(job.folder) == good.files


def test_tensors_that_transformers_does_not_load_are_carried_over(settings, tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source")
    extra = {"mtp.fc.weight": torch.randn(4, 8).bfloat16(), "v_head.summary.bias": torch.randn(1)}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors", {"format": "pt"})
    record = quantize(settings := settings.replace(model_id=source, method="rtn", eval_tasks="none"))
    stored = {name: t for path in model_folder.weight_files(record.path) for name, t in load_file(path).items()}
    assert all(torch.equal(stored[name], tensor) for name, tensor in extra.items())
    assert "mtp.fc" in record.contents.ignore and record.bytes == record.predicted_bytes
    assert evaluate(settings).verdict.passed


@pytest.mark.parametrize("odd", [{"temperature": 0.6}, {"num_return_sequences": 1, "top_p": 0.9, "pad_token_id": -1}])
def test_generation_settings_that_transformers_would_not_save_are_kept_as_they_are(settings, tiny, tmp_path, odd):
    source = shutil.copytree(tiny(), tmp_path / "source")
    kit.edit_json(source / "generation_config.json", **odd, _from_model_config=False)
    record = quantize(settings.replace(model_id=source, method="rtn"))
    assert (record.path / "generation_config.json").read_bytes() == (source / "generation_config.json").read_bytes()


@pytest.mark.parametrize(
    ("usual", "changed"),
    [
        ({}, {"observer": "mse"}),
        ({"method": "rtn"}, {"effort": "high", "group_size": 32, "dampening_frac": 0.3}),
        ({"method": "rtn", "quantization_type": "nvfp4a16"}, {"group_size": 32, "smoothing_strength": 0.5}),
    ],
)
def test_a_setting_that_the_method_ignores_is_named_and_not_recorded(settings, capsys, usual, changed):
    first = quantize(settings := settings.replace(**usual))
    assert "Unused" not in capsys.readouterr().err
    second = quantize(settings.replace(**changed))
    said = capsys.readouterr().err
    assert f"by {first.plan.method}: {', '.join(changed)}." in said and "is up to date" in said
    assert all(getattr(second.plan, name) is None for name in changed)


def test_a_checkpoint_that_older_vllm_would_refuse_is_respelled_and_not_called_up_to_date(settings, capsys):
    record = quantize(settings := settings.replace(method="rtn"))
    config = json.loads((record.path / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "static"
    (record.path / "config.json").write_text(json.dumps(config))
    Workspace(settings.workspace).save(record.replace(files=digests.of_folder(record.path)))
    assert not prepare_quantization(settings).finished()
    mended = quantize(settings)
    assert "Evaluate and upload it again" in capsys.readouterr().err
    assert (mended.files, mended.created_at) == (record.files, record.created_at)
    assert prepare_quantization(settings).finished()
