"""The newer schemes, the KV cache and the example recipes, from quantizing to a stock reader."""

import functools
import json

import kit
import pytest
import torch
from conftest import SMALL
from safetensors.torch import load_file

from shrinklab import evaluate, prepare_quantization, quantize, upload
from shrinklab.config import formats
from shrinklab.config.schemes import SCHEMES
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.evaluation import cached_model, closeness
from shrinklab.evaluation.scorer import SharedPrefixLM
from shrinklab.models import loading
from shrinklab.runtime.kit import MATERIALS

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_fp8(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def to_fp4(x):
    return x.sign() * FP4[(x.abs()[..., None] - FP4).abs().argmin(-1)]


def in_groups(size, grid, scale_of):
    """Return a server's rounding of activations, from its grid and the scale that it gives a group's largest value."""

    def rounding(x, layer):
        groups = x.unflatten(-1, (-1, size))
        scales = scale_of(groups.abs().amax(-1, keepdim=True), layer)
        return (grid(groups / scales) * scales).flatten(-2)

    return rounding


def nvfp4_scale(largest, layer):
    return to_fp8(largest / 6 * layer.input_global_scale) / layer.input_global_scale


# Each scheme's format on disk, and how a server rounds a layer's input.
ROWS = {
    "fp8-block": ("float-quantized", in_groups(128, to_fp8, lambda largest, _: largest / 448)),
    "nvfp4": ("nvfp4-pack-quantized", in_groups(16, to_fp4, nvfp4_scale)),
    "nvfp4a16": ("nvfp4-pack-quantized", lambda x, _: x),
    "mxfp4": ("mxfp4-pack-quantized", in_groups(32, to_fp4, lambda largest, _: (largest / 3.5).log2().floor().exp2())),
}
# Each example recipe's type and method, and the scheme whose limits it gets.
RECIPES = {
    "awq-asymmetric": ("custom", "awq", "int4"),
    "fp8-static-cache": ("custom", "rtn", "int8"),
    "mixed-widths": ("custom", "gptq", "int4"),
    "nvfp4-with-fp8": ("custom", "rtn", "nvfp4"),
    "quip-int4": ("int4", "quip", "int4"),
    "smoothquant-int8": ("int8", "gptq", "int8"),
    "spinquant-int4": ("int4", "spinquant", "int4"),
}
CACHES = {
    "int8-kv8": {"kv_cache": "fp8"},
    "int4-kv8": {"kv_cache": "fp8", "quantization_type": "int4", "method": "rtn"},
}
CASES = {
    **{name: {"quantization_type": name} for name in ROWS},
    **{name: {"recipe": MATERIALS / "03" / f"{name}.yaml"} for name in RECIPES},
    **CACHES,
}
STOCK_READER = """
import json, sys, torch
from transformers import AutoModelForCausalLM
tokens, found = torch.randint(600, (2, 48), generator=torch.Generator().manual_seed(0)), []
for folder in sys.argv[1:]:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    with torch.no_grad():
        logprobs = model(tokens).logits.float().log_softmax(-1)
    base = base if found else logprobs
    kl = (base.exp() * (base - logprobs)).sum(-1).mean().item()
    found.append([sorted(report["missing_keys"] | report["unexpected_keys"]), kl])
assert "shrinklab" not in sys.modules
print(json.dumps(found[1:]))
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny):
    """made("nvfp4") is a case's settings and its checkpoint. All share a workspace, under their default names."""
    workspace = tmp_path_factory.mktemp("schemes")
    base = Settings.of(
        **SMALL, workspace=workspace, model_id=tiny(**WIDE), num_calibration_samples=8, eval_tasks="none"
    )
    base = base.replace(min_top1_agreement=0.4)  # a random model's top tokens are nearly tied; its KL is checked
    return functools.cache(lambda name: (settings := base.replace(**CASES[name]), quantize(settings)))


@pytest.mark.parametrize("name", CASES)
def test_each_is_quantized_evaluated_and_uploaded_under_a_name_of_its_own(made, s3, name):
    settings, record = made(name)
    assert record.output_path == settings.output_path and name in record.output_path
    assert record.bytes == pytest.approx(record.predicted_bytes, rel=0.002)
    assert prepare_quantization(settings).finished()
    evaluation = evaluate(settings)
    assert evaluation.verdict.passed and 0 < evaluation.closeness.kl < 0.04
    assert upload(settings).folder.endswith(record.output_path) and "rejected" not in "".join(s3.objects(""))


def test_stock_transformers_loads_each_in_a_fresh_process_close_to_its_base(made, tiny):
    names = [name for name in CASES if name != "quip-int4"]  # it computes no online transform
    output = kit.python(STOCK_READER, tiny(**WIDE), *(made(name)[1].path for name in names)).stdout
    for name, (strays, kl) in zip(names, json.loads(output.splitlines()[-1]), strict=True):
        assert strays == [] and 0 < kl < 0.04, name


@pytest.mark.parametrize("name", ROWS)
def test_a_scheme_has_its_format_and_size_and_is_evaluated_with_a_servers_rounding(made, name):
    (settings, record), (packing, rounding) = made(name), ROWS[name]
    assert json.loads((record.path / "config.json").read_text())["quantization_config"]["format"] == packing
    assert record.predicted_bytes == prepare_quantization(settings).source.predicted_bytes[name]
    assert (record.plan.quantization_type, record.plan.method) == (name, "gptq") and "stock" in record.plan.note
    layer, x = cached_model.load(record.path).model.layers[0].self_attn.k_proj, torch.randn(2, 9, 128)
    layer.weight.data = torch.eye(128)
    torch.testing.assert_close(layer(x), rounding(x, layer))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_file_is_described_by_what_it_made_and_held_to_its_coarsest_formats_limits(made, name):
    (_, record), (kind, method, coarsest) = made(name), RECIPES[name]
    assert (record.plan.quantization_type, record.plan.method) == (kind, method)
    assert (record.calibration is None) == (name in ("quip-int4", "spinquant-int4"))
    assert formats.limits_for(record.plan.replace(kv_cache=None), record.contents) == SCHEMES[coarsest].limits


def test_the_cache_widens_only_the_limit_of_kl(made):
    _, record = made("int8-kv8")
    assert formats.limits_for(record.plan, record.contents) == SCHEMES["int8"].limits.replace(max_kl=0.1)


def test_every_example_recipe_is_tested():
    assert {path.stem for path in (MATERIALS / "03").glob("*.yaml")} == set(RECIPES)


def test_a_checkpoints_own_recipe_makes_the_same_weights_again(made):
    settings, record = made("nvfp4-with-fp8")
    again = quantize(settings.replace(recipe=record.path / "recipe.yaml"))
    assert again.files["model.safetensors"] == record.files["model.safetensors"]


def test_a_checkpoint_with_online_transforms_warns_transformers_users_in_its_card(made):
    assert "transformers does not compute" in (made("quip-int4")[1].path / "README.md").read_text()
    assert "transformers does not compute" not in (made("spinquant-int4")[1].path / "README.md").read_text()


@pytest.mark.parametrize("name", CACHES)
def test_the_cache_holds_8_bit_floats_at_scales_that_just_cover_the_text(made, name):
    settings, record = made(name)
    model, scales = cached_model.load(record.path), load_file(record.path / "model.safetensors")
    caches = [model(torch.tensor([row]), use_cache=True).past_key_values for row in prepare_quantization(settings).rows]
    for index, (kind, part) in enumerate({"k": "keys", "v": "values"}.items()):
        states = torch.cat([getattr(cache.layers[index], part) for cache in caches], 2)
        codes = states / scales[f"model.layers.{index}.self_attn.{kind}_scale"].float()
        torch.testing.assert_close(codes, to_fp8(codes))
        assert codes.abs().max() > 380 and (codes.abs() > 440).float().mean() < 0.001


@pytest.mark.parametrize(("name", "rounder"), [("int8-kv8", "self_attn"), ("int4-kv8", "self_attn"), ("nvfp4", "proj")])
def test_closeness_and_task_scores_see_the_rounding_though_they_use_no_cache(made, name, rounder):
    folder, row = made(name)[1].path, list(range(5, 45))
    model, tokenizer = cached_model.load(folder), loading.load_tokenizer(folder)

    def measured():
        hidden = closeness.head_input(model, row)
        ((score, _),) = SharedPrefixLM(model, tokenizer).score_tokens([(None, row[:30], row[30:])])
        return hidden, score

    cached = model(torch.tensor([row[:-1]]), use_cache=True, output_hidden_states=True)
    hidden, score = measured()
    torch.testing.assert_close(hidden.squeeze(), cached.hidden_states[-1][0])
    assert score == pytest.approx(cached.logits[0, 29:].log_softmax(-1)[range(10), row[30:]].sum().item(), abs=1e-3)
    for module_name, module in model.named_modules():
        module.quantization_enabled = not module_name.endswith(rounder)
    unrounded, unrounded_score = measured()
    assert (hidden - unrounded).abs().max() > 0.01 and abs(score - unrounded_score) > 1e-3


def test_tokens_that_reach_a_layer_with_no_batch_dimension_each_get_their_own_scale(settings):
    record = quantize(settings.replace(quantization_type="fp8", method="rtn"))
    layer, x = cached_model.load(record.path).model.layers[0].mlp.up_proj, torch.randn(3, 64)
    torch.testing.assert_close(layer(x)[:1], layer(x[:1]))


def test_the_job_says_what_serves_the_checkpoint_before_the_work(settings, capsys):
    quantize(settings.replace(quantization_type="nvfp4a16", method="rtn"))
    before, _ = capsys.readouterr().err.split("Quantizing to", 1)
    assert "vLLM serves nvfp4a16 from 0.10 and before 0.16 on GPUs of capability 8.0 or above; from 0.16" in before


def test_blocks_that_do_not_divide_the_model_are_refused_with_the_types_that_fit(settings):
    with pytest.raises(LabError, match=r"No fp8-block group size \(128\) divides.*Use int8 or fp8 or"):
        prepare_quantization(settings.replace(quantization_type="fp8-block"))
