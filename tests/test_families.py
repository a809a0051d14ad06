"""Mixtures of experts, hybrids and vision-language models, each as a small random model of its real architecture."""

import functools
import json
import re
import shutil

import kit
import pytest
import torch
from compressed_tensors.utils import match_name
from conftest import SMALL
from family_checks import WITH_A_ROW, WITHOUT_A_ROW, assert_loads_whole_and_close, stock_loadings
from llmcompressor import oneshot
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shrinklab import Settings, download, evaluate, quantize, upload
from shrinklab.evaluation import cached_model
from shrinklab.models import experts, families, footprint, loading, model_folder, shortening
from shrinklab.models.download import describe_folder
from shrinklab.quantization.matched import blocks, smoothing, solver
from shrinklab.quantization.matched.fitter import Options
from shrinklab.quantization.matched.grid import Grid
from shrinklab.quantization.matched.modifier import MatchedModifier
from shrinklab.storage import folders
from shrinklab.storage.workspace import Workspace

CPU = torch.device("cpu")
ALL = WITH_A_ROW + WITHOUT_A_ROW
LOOSE = {"max_kl": 1, "min_top1_agreement": 0, "max_perplexity_ratio": 2}
KEPT = re.compile(r"\.gate\.|router|shared_expert_gate|in_proj_[ab]\.|mamba\.in_proj|conv1d|A_log|visual|vision_tower")


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    """job("mixtral") is the settings and the record of a default run."""

    def run(family):
        settings = Settings.of(**SMALL, workspace=tmp_path_factory.mktemp("families") / "w", model_id=tiny(family))
        return settings, quantize(settings)

    return functools.cache(run)


def stored(folder):
    return {name: value for path in model_folder.weight_files(folder) for name, value in load_file(path).items()}


def kl(settings, **changes):
    record = quantize(settings, **changes)
    return evaluate(settings, output_path=record.output_path, eval_tasks="none", **LOOSE).closeness.kl


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL)
def test_a_family_is_quantized_evaluated_and_uploaded_with_its_processors_files(job, tiny, s3, family):
    settings, record = job(family)
    assert record.plan.method == ("matched" if family in WITH_A_ROW else "gptq")
    assert (family in record.plan.note) == (family in WITHOUT_A_ROW)
    assert record.bytes == pytest.approx(download(settings).predicted_bytes["int8"], rel=0.002)
    evaluation = evaluate(settings)
    assert evaluation.verdict.passed and 0 < evaluation.closeness.kl < 0.006
    upload(settings)
    assert folders.require_complete(s3, record.output_path).digests.items() >= record.files.items()
    for path in tiny(family).glob("*processor_config.json"):
        assert (record.path / path.name).read_bytes() == path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL)
def test_routers_gates_and_towers_keep_their_weights_and_all_else_is_quantized(job, tiny, family):
    before, after = stored(tiny(family)), stored(folder := job(family)[1].path)
    assert all(torch.equal(value, after[name]) for name, value in before.items() if KEPT.search(name))
    matrices = [name for name, value in after.items() if value.ndim == 2 and re.search(r"\.\d+\..*weight$", name)]
    assert all(bool(KEPT.search(name)) != (after[name].dtype == torch.int8) for name in matrices)
    # vLLM looks a layer up in `ignore` by its stored name, but for calling Granite's `mamba` a `mixer`.
    ignore = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    for name in matrices:
        served = name.removesuffix(".weight").replace(".mamba.", ".mixer.")
        assert any(match_name(served, each) for each in ignore) == bool(KEPT.search(name)), name


@pytest.fixture(scope="module")
def loadings(job, tiny):
    return dict(zip(ALL, stock_loadings([(tiny(family), job(family)[1].path) for family in ALL]), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL)
def test_transformers_loads_it_in_a_fresh_process_close_to_its_base(job, loadings, family):
    assert_loads_whole_and_close(family, job(family)[1].path, loadings[family], max_kl=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w3.weight_scale"),
        ("qwen3_moe", "model.layers.1.mlp.experts.5.up_proj.weight_scale"),
        ("granitemoehybrid", "model.layers.1.block_sparse_moe.experts.3.up_proj.weight_scale"),
        ("granitemoehybrid", "model.layers.1.block_sparse_moe.router.layer.weight"),
        ("qwen2_5_vl", "model.layers.1.mlp.up_proj.weight_scale"),
        ("gemma3", "language_model.model.layers.1.mlp.up_proj.weight_scale"),
    ],
)
def test_tensors_have_the_names_that_vllm_reads(job, family, name):
    assert name in stored(job(family)[1].path)


@pytest.mark.parametrize("family", WITH_A_ROW)
def test_matched_walks_the_blocks_as_the_model_does_and_smoothing_changes_no_output(tiny, monkeypatch, family):
    from llmcompressor.modeling.offset_norm import norm_calibration_context

    monkeypatch.setattr(blocks, "working_dtype", lambda device: torch.float32)
    model, rows = loading.load_for_quantizing(tiny(family)), list(map(torch.arange, (60, 50, 7)))
    decoder = families.of(model).decoder_of(model)

    def outputs():
        return torch.cat([decoder(row[None]).last_hidden_state[0] for row in rows])

    with torch.no_grad():
        theirs = outputs()
        with norm_calibration_context(model):
            batches = blocks.embed(model, rows, CPU, blocks.Streams(2, CPU))
            fitted = blocks.fit(
                model, batches, Options(Grid(8, scale_dtype=torch.float32), 0.05, "mse", smoothing.solve)
            )
        for layer, each in fitted.items():
            layer.weight.copy_(solver.dequantize(each.codes, each.scales))
        original = decoder.norm(torch.cat([batch.original[batch.weights > 0] for batch in batches]))
        quantized = decoder.norm(torch.cat([batch.quantized[batch.weights > 0] for batch in batches]))
        assert (original - theirs).norm() < 1e-5 * theirs.norm()
        assert (quantized - outputs()).norm() < 1e-4 * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoehybrid"])
def test_matched_beats_gptq_on_experts(settings, tiny, family):
    settings = settings.replace(model_id=tiny(family), quantization_type="int4")
    assert kl(settings, output_path="ours") < 0.95 * kl(settings, method="gptq", output_path="stock")


def test_an_expert_that_no_token_reaches_is_still_calibrated(tiny):
    model, rows = loading.load_for_quantizing(tiny("qwen3_moe")), list(torch.arange(600).view(10, 60))
    mixture, seen = model.model.layers[0].mlp, []
    mixture.gate.weight[:] = 0  # all experts tie, so every token takes the same two
    mixture.gate.register_forward_hook(lambda _, args, output: seen.append((args[0].float(), output[2])))
    with torch.no_grad():
        batches = blocks.embed(model, rows, CPU, blocks.Streams(2, CPU))
        fitted = blocks.fit(model, batches, Options(grid := Grid(4, 32), 0.05, "mse", None))
    x, chosen = seen[-1]
    idle = mixture.experts[min(set(range(6)) - set(chosen.flatten().tolist()))]
    inner = torch.nn.functional.silu(idle.gate_proj(x)) * idle.up_proj(x)
    for layer, inputs in ((idle.up_proj, x), (idle.down_proj, inner)):
        ours = solver.dequantize(fitted[layer].codes, fitted[layer].scales)
        blind = solver.dequantize(*solver.quantize(layer.weight.clone(), torch.eye(layer.in_features), grid, 0.05))
        assert (inputs @ (ours - layer.weight).T).norm() < 0.95 * (inputs @ (blind - layer.weight).T).norm()


@pytest.mark.slow
def test_experts_load_as_before_after_a_run_and_their_activations_are_rounded_in_evaluation(job, tiny):
    model = cached_model.load(job("qwen3_moe")[1].path)
    expert, x = model.model.layers[0].mlp.experts[0], torch.tensor([[1.0] + [0.001] * 63, [0.001] * 64])
    first, second = expert.up_proj(x)
    assert torch.equal(first, expert.up_proj(x[:1].round())[0]) and second.abs().max() > 0
    base, report = AutoModelForCausalLM.from_pretrained(tiny("qwen3_moe"), output_loading_info=True)
    expected = stored(tiny("qwen3_moe"))["model.layers.0.mlp.experts.2.down_proj.weight"]
    assert not any(report.values()) and torch.equal(base.model.layers[0].mlp.experts.down_proj[2], expected)


def test_unstacked_experts_compute_what_stacked_ones_do(tiny):
    model, ids = loading.load_model(tiny("mixtral")), torch.arange(40).view(2, 20)
    expected = model(ids).logits
    experts.unstack(model)
    experts.run_only_the_chosen(model)
    assert not experts.stacked(model) and torch.allclose(model(ids).logits, expected, atol=1e-5)
    assert list(loading.empty_model(tiny("mixtral")).state_dict()) == list(model.state_dict())


def test_the_matched_modifier_takes_experts_without_the_kit(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny("mixtral"))
    dataset = torch.utils.data.DataLoader([{"input_ids": row} for row in torch.arange(128).view(4, 32)])
    oneshot(
        model=model, dataset=dataset, recipe=[MatchedModifier(scheme="W8A8", ignore=["lm_head"])], pipeline="matched"
    )
    assert model.model.layers[1].mlp.experts[3].down_proj.weight.dtype == torch.int8


@pytest.mark.parametrize(
    ("family", "ignore"), [("llama", r"re:.*down_proj,re:.*\.0\.self_attn\.[qkv]_proj"), ("qwen3_moe", "re:.*experts")]
)
def test_matched_leaves_ignored_layers_as_they_were(settings, tiny, family, ignore):
    record = quantize(settings, model_id=tiny(family), ignore=ignore)
    before, after = stored(tiny(family)), stored(record.path)
    left = [name for name in before if any(match_name(name, each) for each in ignore.split(","))]
    assert record.plan.method == "matched" and left and all(torch.equal(before[name], after[name]) for name in left)
    model, report = AutoModelForCausalLM.from_pretrained(record.path, output_loading_info=True)
    base, ids = AutoModelForCausalLM.from_pretrained(tiny(family)), torch.arange(50)[None]
    errors = (model(ids).logits - base(ids).logits).norm(dim=-1) / base(ids).logits.norm(dim=-1)
    assert not any(report.values()) and errors.median() < 0.05  # a few tokens go to other experts


def test_a_drafting_head_that_the_architecture_skips_travels_with_the_checkpoint(settings, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "drafting")
    extra = {name: torch.randn(64, 64).bfloat16() for name in ("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight")}
    save_file({k: v.clone() for k, v in stored(folder).items()} | extra, folder / "model.safetensors", {"format": "pt"})
    for declared in (0, 1):
        text = json.loads((folder / "config.json").read_text())["text_config"]
        kit.edit_json(folder / "config.json", text_config=text | {"mtp_num_hidden_layers": declared})
        after = stored(quantize(settings, model_id=folder, method="rtn", output_path=f"m{declared}").path)
        assert all(torch.equal(after[name], value) for name, value in extra.items())


@pytest.mark.parametrize("family", WITH_A_ROW)
def test_the_memory_estimate_counts_the_models_parameters(settings, tiny, family):
    source = download(settings, model_id=tiny(family))
    shape = footprint.Shape.of(json.loads((source.path / "config.json").read_text()))
    assert shape.parameters == pytest.approx(source.parameters, rel=0.06)


@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_5"])
def test_a_shortened_hybrid_keeps_a_block_of_each_kind(settings, tiny, family):
    kinds = ("linear_attention", "full_attention", "linear_attention")
    folder = kit.make_model(settings.workspace.parent / "long", family, num_hidden_layers=3, layer_types=list(kinds))
    workspace = Workspace(settings.workspace)
    short = describe_folder(shortening.first_blocks(describe_folder(folder, workspace), 1, workspace), workspace)
    assert loading.load_model(short.path).config.get_text_config().layer_types == list(kinds[:2])
