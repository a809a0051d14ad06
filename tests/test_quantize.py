import json
import shutil

import kit
import pytest
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from shrinklab import prepare_quantization, quantize
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.quantization.matched.modifier import MatchedModifier
from shrinklab.quantization.recipes import build_recipe
from shrinklab.storage.workspace import Workspace


def divergence(settings, record):
    """KL from the base, with both models as stock transformers loads them."""
    base, small = (
        AutoModelForCausalLM.from_pretrained(p, dtype=torch.float32) for p in (settings.model.model_id, record.path)
    )
    rows = kit.heldout_text(settings).tokenize(AutoTokenizer.from_pretrained(record.path), base.config)
    with torch.no_grad():
        p, q = (
            torch.cat([model(torch.tensor([row])).logits[0] for row in rows]).log_softmax(-1) for model in (base, small)
        )
    return torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()


@pytest.mark.parametrize("method", ["matched", "gptq", "awq", "rtn"])
@pytest.mark.parametrize(
    ("scheme", "layout"), [("int8", "int-quantized"), ("int4", "pack-quantized"), ("fp8", "float-quantized")]
)
def test_each_type_and_method_gives_a_standard_checkpoint(settings, scheme, layout, method):
    record = quantize(settings.replace(quantization_type=scheme, method=method))
    folder = record.path
    config = json.loads((folder / "config.json").read_text())
    assert (config["quantization_config"]["format"], config["dtype"], config["tie_word_embeddings"]) == (
        layout,
        "bfloat16",
        True,
    )
    assert {"recipe.yaml", "README.md", "tokenizer.json", "chat_template.jinja"} <= record.files.keys()
    assert not [t.name for t in model_folder.tensors(folder) if t.dtype == "F32" or t.name == "lm_head.weight"]
    assert record.bytes == pytest.approx(record.predicted_bytes, rel=0.005)
    assert record.versions["compressed-tensors"] in (folder / "README.md").read_text()
    assert 0 < divergence(settings, record) < (0.03 if scheme == "int4" else 0.005)


@pytest.mark.parametrize("layout", ["llama", "granite", "qwen2", "qwen3", "mistral"])
def test_matched_beats_gptq_on_each_layout_with_rows_of_unequal_length(settings, tiny, layout):
    settings = settings.replace(model_id=tiny(layout), max_seq_length=512)
    assert len({len(row) for row in prepare_quantization(settings).rows}) > 5
    for scheme, margin in (("int4", 0.95), ("int8", 1.1)):
        ours, stock = (
            divergence(settings, quantize(settings.replace(quantization_type=scheme, method=m)))
            for m in ("matched", "gptq")
        )
        assert ours < margin * stock


@pytest.mark.parametrize("layout", ["gemma2", "phi3"])
def test_another_layout_gets_stock_gptq_and_says_so(settings, tiny, layout):
    settings = settings.replace(model_id=tiny(layout))
    record = quantize(settings)
    assert record.plan.method == "gptq" and layout in record.plan.note
    assert divergence(settings, record) < 0.005
    with pytest.raises(LabError, match="need a Llama's layout"):
        prepare_quantization(settings.replace(smoothing_strength=0.5))


@pytest.mark.parametrize("layout", ["gpt2"])
def test_a_layout_without_linear_layers_is_refused_before_calibration(settings, tiny, layout):
    with pytest.raises(LabError, match="quantizes Linear ones"):
        prepare_quantization(settings.replace(model_id=tiny(layout))).load()


@pytest.mark.parametrize(("dtype", "stored"), [("float16", "F16"), ("float32", "F32")])
def test_the_sources_dtype_and_untied_head_are_kept(settings, tiny, dtype, stored):
    settings = settings.replace(model_id=tiny(dtype=dtype, tie_word_embeddings=False, shard="100KB"))
    record = quantize(settings)
    assert {tensor.dtype for tensor in model_folder.tensors(record.path)} == {stored, "I8"}
    assert divergence(settings, record) < 0.005


def test_a_group_size_is_chosen_to_fit_and_a_misfit_names_those_that_do(settings):
    assert prepare_quantization(settings.replace(quantization_type="int4")).plan.group_size == 64
    with pytest.raises(LabError, match=r"128 does not divide.*\[64, 32\]"):
        prepare_quantization(settings.replace(quantization_type="int4", group_size=128))


@pytest.mark.parametrize("method", ["matched", "gptq"])
@pytest.mark.parametrize(
    "change", [{"dampening_frac": 0.5}, {"smoothing_strength": 0.2}, {"observer": "mse", "quantization_type": "int4"}]
)
def test_each_recipe_setting_changes_the_weights(settings, method, change):
    usual = settings.replace(
        method=method, **{**change, **dict.fromkeys(change.keys() - {"quantization_type"}), "observer": "minmax"}
    )
    first, second = quantize(usual), quantize(usual.replace(**change))
    assert first.files["model.safetensors"] != second.files["model.safetensors"]
    assert change.items() <= dict(second.plan).items()


def run(job, recipe):
    with job.running():
        oneshot(model=job.model, processor=job.tokenizer, dataset=job.dataset, recipe=recipe, pipeline=job.pipeline)
    return job.save()


def test_the_matched_modifier_works_without_the_kit_and_names_a_layer_to_ignore(tiny):
    def quantized(**options):
        model, rows = AutoModelForCausalLM.from_pretrained(tiny()), torch.arange(640).view(10, 64)
        dataset = torch.utils.data.DataLoader([{"input_ids": row} for row in rows])
        return oneshot(
            model=model, dataset=dataset, recipe=[MatchedModifier(scheme="W8A8", **options)], pipeline="matched"
        )

    assert quantized(ignore=["lm_head"]).model.layers[0].mlp.up_proj.weight.dtype == torch.int8
    with pytest.raises(LabError, match="This recipe quantizes lm_head. Add it to `ignore`."):
        quantized()


def test_a_silent_fall_back_to_rounding_fails(settings):
    job = prepare_quantization(settings.replace(method="gptq", quantization_type="int4"))
    job.load()
    with pytest.raises(LabError, match="rounded them plainly"):
        run(job, [GPTQModifier(config_groups={"g": job.scheme}, ignore=job.ignore, dampening_frac=-2.0)])


def test_a_chat_template_in_the_older_file_survives(settings, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "older")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": kit.TEMPLATE}))
    (folder / "modeling.py").write_text("raise SystemExit")
    record = quantize(settings.replace(model_id=folder, method="rtn"))
    chat = AutoTokenizer.from_pretrained(record.path).apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False
    )
    assert chat == "<s>[user]Hi</s>" and "modeling.py" not in record.files


@pytest.mark.parametrize("effort", ["normal", "high"])
def test_the_same_seed_gives_the_same_bytes(settings, effort):
    settings = settings.replace(quantization_type="int4", effort=effort, num_calibration_samples=12, max_seq_length=64)
    first, again, other = (
        quantize(settings.replace(output_path=f"m{i}", seed=seed)) for i, seed in enumerate((1, 1, 2))
    )
    assert first.files == again.files and first.files["model.safetensors"] != other.files["model.safetensors"]


@pytest.mark.parametrize("layout", ["granite", "mistral"])
def test_high_effort_makes_up_for_scant_text(settings, tiny, layout):
    settings = settings.replace(model_id=tiny(layout), quantization_type="int4", num_calibration_samples=5)
    normal, high = (quantize(settings.replace(effort=effort, output_path=effort)) for effort in ("normal", "high"))
    assert high.bytes == normal.bytes and divergence(settings, high) < divergence(settings, normal)


def test_finished_work_is_kept_until_its_inputs_or_files_change(evaluated):
    folder = Workspace(evaluated.workspace).model(evaluated.output_path)
    assert (
        prepare_quantization(evaluated).finished()
        and not prepare_quantization(evaluated.replace(max_seq_length=100)).finished()
    )
    kit.damage(folder)
    assert not prepare_quantization(evaluated).finished()


def test_a_folder_that_the_kit_did_not_make_is_never_replaced(settings):
    (Workspace(settings.workspace).folder("models", settings.output_path) / "mine.txt").touch()
    with pytest.raises(LabError, match="not made by shrinklab"):
        quantize(settings)


def test_the_matched_modifier_refuses_another_pipeline(settings):
    job = prepare_quantization(settings)
    job.load()
    job.pipeline = "independent"
    with pytest.raises(LabError, match='pipeline="matched"'):
        run(job, build_recipe(job.plan, job.ignore, job.family))
