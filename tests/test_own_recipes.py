"""Recipe files, `ignore`, and recipes written by hand."""

import json
import textwrap

import pytest
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier

from shrinklab import evaluate, prepare_quantization, quantize, upload
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.quantization import runs
from shrinklab.runtime import digests

INT4 = "{num_bits: 4, strategy: group, group_size: 32}"
INT8 = "{num_bits: 8, strategy: channel}"
PLAIN = "QuantizationModifier: {scheme: W8A8, ignore: [lm_head]}"


def staged(modifiers):
    return f"quant_stage:\n  quant_modifiers:\n{textwrap.indent(modifiers, '    ')}\n"


def grouped(*groups, ignore="[lm_head]"):
    """Spell a recipe of these groups, each given as its targets and its weights."""
    named = ", ".join(f"g{n}: {{targets: {targets}, weights: {rest}}}" for n, (targets, rest) in enumerate(groups))
    return staged(f"QuantizationModifier: {{ignore: {ignore}, config_groups: {{{named}}}}}")


@pytest.fixture
def with_recipe(settings, tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return settings.replace(recipe=tmp_path / name)

    return write


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(runs, "watching", lambda *_, **__: pytest.fail("the work was started"))


REFUSED = {
    "empty": ("", "nested as `quant_stage:`"),
    "binary": (b"\xff\xfe\x00", "not a short UTF-8 text"),
    "bad yaml": ("quant_stage:\n  a: [1,\n b: }", "not plain YAML or JSON at line 3"),
    "no stage": (PLAIN, "`QuantizationModifier` is not a stage"),
    "no group": (f"quant_stage:\n  {PLAIN}", "not a group of modifiers"),
    "twice": (staged(f"{PLAIN}\n{PLAIN}"), "given twice"),
    "misspelt modifier": (staged("GptqModifer: {}"), "Did you mean GPTQModifier"),
    "misspelt argument": (staged("GPTQModifier: {scheme: W8A8, dampening: 1}"), "dampening: there is no such argument"),
    "unknown preset": (staged("GPTQModifier: {scheme: W9A9}"), "must either be a preset"),
    "pruning": (staged("SparseGPTModifier: {sparsity: 0.5}"), "removes weights"),
    "no quantizer": (staged("SmoothQuantModifier:"), "quantizes nothing"),
    "awq last": (staged(f"{PLAIN}\nAWQModifier:"), "AWQ must be run with a subsequent"),
    "cache alone": (staged("QuantizationModifier: {kv_cache_scheme: {type: float}}"), "quantizes no weights"),
    "no layer": (grouped(("['re:.*c_attn']", INT4)), "c_attn, is left with no layer.*model.layers.0.self_attn.q_proj"),
    "bad pattern": (grouped(("['re:(']", INT4)), "not a regular expression"),
    "head": (grouped(("[Linear]", INT4), ignore="[]"), "quantizes lm_head. Add it to `ignore`"),
    "tied embeddings": (grouped(("[Embedding]", INT8)), "quantizes model.embed_tokens"),
    "fused": (grouped(("[Linear]", INT4), ("['re:.*v_proj']", INT8)), "joins .*q_proj and .*v_proj into one matrix"),
    "ambiguous": (grouped(("['re:.*mlp.*']", INT4), ("['re:.*down_proj']", INT8)), "two formats"),
    "group of 16": (grouped(("[Linear]", INT4.replace("32", "16"))), "no kernel for int4 by group of 16"),
    "misfit": (staged("GPTQModifier: {scheme: W4A16, ignore: [lm_head]}"), "64 by 64 weights, which groups of 128"),
    "dense": (grouped(("[Linear]", f"{INT4}, format: dense")), "stored as dense"),
    "integer cache": (staged(PLAIN.replace("}", ", kv_cache_scheme: {type: int}}")), "only attention and its KV cache"),
    "cache left out": (
        staged(PLAIN.replace("]}", ", 're:.*layers.0.*'], kv_cache_scheme: {type: float}}")),
        "would not calibrate the KV cache of model.layers.0",
    ),
    "rotated keys": (staged(f"SpinQuantModifier: {{rotations: [R3]}}\n{PLAIN}"), "cannot rotate queries and keys"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_recipe_that_is_malformed_or_that_no_server_loads_is_refused_before_any_work(with_recipe, case):
    text, message = REFUSED[case]
    with pytest.raises(LabError, match=message):
        prepare_quantization(with_recipe(text).replace(calibration_data="./never-read.txt"))


@pytest.mark.parametrize(
    "text",
    [
        "quant_stage: !!python/object/apply:os.mkdir [{ran}]",
        "quant_stage: !!python/object/new:os.mkdir [{ran}]",
        staged("QuantizationModifier: {{scheme: W8A8, ignore: [lm_head], weight_observer: '{code}:Mine'}}"),
        staged("QuIPModifier: {{transform_config: {{config_groups: {{v: {{type: '{code}:Mine'}}}}}}}}\n")
        + "    QuantizationModifier: {{scheme: W8A8, ignore: [lm_head]}}",
    ],
)
def test_a_recipe_runs_no_code(with_recipe, tmp_path, text):
    (code := tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(LabError, match="cannot be used"):
        quantize(with_recipe(text.format(ran=tmp_path / "ran", code=code)))
    assert not (tmp_path / "ran").exists()


def test_a_recipe_that_the_library_cannot_run_on_this_model_gets_a_plain_message(with_recipe):
    with pytest.raises(LabError, match="cannot run this recipe on this model"):
        quantize(with_recipe(staged(f"QuIPModifier: {{transform_block_size: 48}}\n{PLAIN}")))


def test_an_edited_recipe_file_gets_another_name_and_takes_ignore_and_the_cache(with_recipe, capsys):
    first = quantize(with_recipe(grouped(("[Linear]", INT4))).replace(method="awq", group_size=64))
    assert "Unused, having no effect on a recipe file: method, group_size." in capsys.readouterr().err
    as_json = json.dumps(
        {"a_stage": {"a_modifiers": {"QuantizationModifier": {"scheme": "W8A8", "ignore": ["lm_head"]}}}}
    )
    second = quantize(with_recipe(as_json).replace(ignore="re:.*down_proj", kv_cache="fp8"))
    assert first.output_path != second.output_path and digests.of_folder(first.path) == first.files
    assert (first.plan.method, first.plan.group_size, second.plan.kv_cache) == ("rtn", 32, "fp8")
    assert "model.layers.1.mlp.down_proj" in second.contents.ignore


def test_a_recipe_in_s3_is_fetched_and_is_not_up_to_date_once_it_changes(settings, s3):
    settings = settings.replace(recipe=f"s3://{s3.bucket}/recipes/mine.yaml")
    for weights, bits in ((INT4, 4), (INT8, 8)):
        s3.client.put_object(Bucket=s3.bucket, Key="recipes/mine.yaml", Body=grouped(("[Linear]", weights)).encode())
        assert quantize(settings).contents.groups[0].weights.num_bits == bits


def test_ignored_layers_keep_their_weights_and_the_checkpoint_gets_its_own_name(settings):
    plain = quantize(settings := settings.replace(method="rtn"))
    record = quantize(
        settings.replace(method="matched", ignore=["model.layers.0", r"re:.*\.[0-9]{1,2}\.mlp\.down_proj"])
    )
    packed = {tensor.name for tensor in model_folder.tensors(record.path) if tensor.dtype == "I8"}
    assert len(packed) == 6 and all(".1." in name and "down" not in name for name in packed)
    assert record.output_path.startswith(f"{plain.output_path}-except-") and record.bytes == record.predicted_bytes


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        ("down_proj", r"no Linear layer of this model with 'down_proj'.*re:\.\*down_proj\$"),
        ("re:.*gate_proj", "joins .*gate_proj and .*up_proj"),
        ("re:.*", "no layer of this model"),
        ("re:[", "not a regular expression"),
    ],
)
def test_an_ignore_that_means_nothing_or_splits_a_fused_layer_is_refused(settings, ignore, message):
    with pytest.raises(LabError, match=message):
        prepare_quantization(settings.replace(ignore=ignore, method="rtn"))


def test_awq_passes_over_a_scaling_whose_layers_are_all_ignored(settings):
    record = quantize(settings.replace(method="awq", ignore="model.layers.1.mlp.down_proj", num_calibration_samples=5))
    assert record.plan.method == "awq" and "model.layers.1.mlp.down_proj" in record.contents.ignore


def test_ignoring_the_layers_that_do_not_fit_lets_a_group_size_fit(settings, tiny):
    settings = settings.replace(model_id=tiny(intermediate_size=96), quantization_type="int4", method="rtn")
    assert prepare_quantization(settings).plan.group_size == 32
    assert quantize(settings.replace(ignore="re:.*down_proj")).plan.group_size == 64


def by_hand(settings, write, announced=True):
    job = prepare_quantization(settings)
    job.load()
    recipe = write(job)
    with job.running(recipe if announced else None):
        oneshot(model=job.model, processor=job.tokenizer, dataset=job.dataset, recipe=recipe, pipeline=job.pipeline)
    return job.save()


def mixed(job):
    job.scheme.targets = ["re:.*mlp.*proj"]
    groups = {"a": job.scheme, "b": preset_name_to_scheme("W8A8", ["re:.*attn.*proj"])}
    return [QuantizationModifier(config_groups=groups, ignore=job.ignore)]


@pytest.mark.parametrize("announced", [True, False])
def test_a_mixed_recipe_written_by_hand_is_saved_beside_the_plain_model_evaluated_and_uploaded(settings, s3, announced):
    plain = quantize(asked := settings.replace(method="rtn", quantization_type="int4"))
    record = by_hand(asked, mixed, announced)
    assert "-custom-" in record.output_path and digests.of_folder(plain.path) == plain.files
    assert {(group.quantization_type, group.weights.num_bits) for group in record.contents.groups} == {
        ("int4", 4),
        ("int8", 8),
    }
    # A random model's top tokens are nearly tied.
    named = asked.replace(output_path=record.output_path, eval_tasks="none", min_top1_agreement=0.4)
    assert evaluate(named).verdict.passed and upload(named).folder.endswith(record.output_path)


def test_a_recipe_that_departs_from_a_given_setting_does_not_replace_the_settings_model(settings):
    def coarser(job):
        job.scheme.weights.group_size = 64
        return [QuantizationModifier(config_groups={"g": job.scheme}, ignore=job.ignore)]

    old = quantize(settings := settings.replace(method="rtn", quantization_type="int4", group_size=32))
    record = by_hand(settings, coarser)
    assert record.plan.group_size == 64 and record.path != old.path and digests.of_folder(old.path) == old.files
    with pytest.raises(LabError, match="is taken"):
        by_hand(settings.replace(output_path=old.output_path), coarser)


def test_another_method_by_hand_is_recorded_as_it_ran_under_the_types_name(settings):
    def gptq(job):
        job.scheme.weights.group_size = 32
        return [GPTQModifier(config_groups={"g": job.scheme}, ignore=job.ignore, dampening_frac=0.2)]

    record = by_hand(settings := settings.replace(quantization_type="int4"), gptq)
    assert (record.plan.method, record.plan.group_size, record.plan.dampening_frac) == ("gptq", 32, 0.2)
    assert (record.plan.effort, record.contents.modifiers, record.contents.ignore) == (
        None,
        ["GPTQModifier"],
        ["lm_head"],
    )
    assert record.output_path == settings.output_path and "by gptq" in (record.path / "README.md").read_text()


@pytest.mark.parametrize(("changes", "is_the_kits"), [({}, True), ({"block_size": 16}, False)])
def test_a_recipe_written_by_hand_is_up_to_date_only_if_it_is_the_kits_own(settings, changes, is_the_kits):
    def gptq(job):
        return [GPTQModifier(config_groups={"group_0": job.scheme}, ignore=job.ignore, dampening_frac=0.1, **changes)]

    by_hand(settings := settings.replace(quantization_type="int4", method="gptq"), gptq)
    assert bool(prepare_quantization(settings).finished()) == is_the_kits


def test_a_recipe_written_by_hand_that_no_server_loads_is_refused_before_the_work(settings, no_work):
    def split(job):
        return [QuantizationModifier(scheme="W8A8", ignore=[*job.ignore, "re:.*v_proj"])]

    with pytest.raises(LabError, match="into one matrix"):
        by_hand(settings.replace(method="rtn"), split)


def test_a_recipe_written_by_hand_that_needs_text_is_refused_by_a_job_with_none(settings, no_work):
    with pytest.raises(LabError, match="needs calibration text"):
        by_hand(settings.replace(method="rtn"), lambda job: [GPTQModifier(scheme="W8A8", ignore=job.ignore)])
