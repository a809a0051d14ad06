"""One test for each function of compat.py. A failure here means that a release has made that function needless."""

import inspect
import io
import json
import re
from pathlib import Path

import kit
import pytest
import torch
import yaml

from shrinklab import compat, quantize
from shrinklab.models import experts, loading
from shrinklab.runtime.kit import PACKAGE


def public(owner, word):
    return [name for name in dir(owner) if word in name.lower() and not name.startswith("_")]


def test_every_function_has_a_test_here():
    names = [name for name, value in vars(compat).items() if getattr(value, "__module__", "") == compat.__name__]
    assert len(names) > 10 and [name for name in names if f"test_{name}_is_needed" not in globals()] == []


def test_no_other_module_imports_a_private_one():
    """ruff's SLF001 covers private attributes."""
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "compat.py"}
    assert [path for path, text in sources.items() if re.search(r"^\s*(from|import) .*[. ]_\w", text, re.M)] == []


def test_onednn_linear_is_needed():
    with torch.profiler.profile() as profile:
        torch.nn.functional.linear(torch.randn(256, 256), torch.randn(256, 256))
    assert not [event.name for event in profile.events() if "mkldnn" in event.name]
    assert not public(torch.ops.mkldnn, "linear_pointwise")


def test_int8_matmul_is_needed():
    codes = torch.full((32, 32), 100, dtype=torch.int8)
    assert (codes @ codes).dtype == torch.int8 and not public(torch, "int_mm")
    assert compat.int8_matmul(codes, codes).unique().tolist() == [320_000]


def test_decoder_blocks_is_needed(tiny):
    model = loading.load_model(tiny())
    assert not public(model, "no_split") and compat.decoder_blocks(model) == list(model.model.layers)


def test_skipped_on_loading_is_needed(tiny, monkeypatch):
    from transformers import LlamaForCausalLM

    monkeypatch.setattr(LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"layers\.1\."])
    model, report = LlamaForCausalLM.from_pretrained(tiny(), num_hidden_layers=1, output_loading_info=True)
    assert not any(report.values())
    stored = ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"]
    assert compat.skipped_on_loading(model, stored) == stored[1:]


@pytest.fixture
def experts_folder(settings, tiny):
    return quantize(settings, model_id=tiny("mixtral"), method="rtn").path


def test_keeping_experts_quantized_is_needed(experts_folder):
    from transformers import AutoModelForCausalLM

    assert experts.stacked(AutoModelForCausalLM.from_pretrained(experts_folder))
    assert loading.load_model(experts_folder).model.layers[0].mlp.experts[0].up_proj.quantization_scheme


def test_transformers_reads_experts_is_needed(tiny):
    """tests/test_families.py holds its answers to what transformers really does."""
    packed = ["experts.0.up_proj.weight_packed"]
    assert compat.transformers_reads_experts(loading.load_config(tiny("mixtral")), packed)
    assert not compat.transformers_reads_experts(loading.load_config(tiny("granitemoe")), packed)


def test_describe_unpacked_experts_is_needed(experts_folder):
    from transformers import AutoModelForCausalLM

    quantization = json.loads((experts_folder / "config.json").read_text())["quantization_config"]
    del quantization["config_groups"][compat.READER_HINT]
    kit.edit_json(experts_folder / "config.json", quantization_config=quantization)
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        AutoModelForCausalLM.from_pretrained(experts_folder)


@pytest.fixture
def int8_folder(evaluated):
    return evaluated.workspace / "models" / evaluated.output_path


def test_keep_compressed_is_needed(int8_folder):
    model = loading.load_model(int8_folder, dequantize=False)
    layer = model.model.layers[0].mlp.up_proj
    assert layer.weight.dtype == torch.int8
    model(torch.arange(4)[None])
    assert layer.weight.is_floating_point()


def test_remove_forward_wrappers_is_needed(int8_folder):
    import compressed_tensors.quantization as library

    model = loading.load_model(int8_folder)
    model.apply(library.disable_quantization)
    assert "forward" in vars(model.model.layers[0].mlp.up_proj) and not public(library, "unwrap")


def test_awq_without_a_gpu_is_needed(settings, monkeypatch):
    monkeypatch.setattr(compat, "awq_without_a_gpu", io.StringIO)  # any context manager that does nothing
    with pytest.raises(RuntimeError, match="(?i)pin|driver|cuda|accelerator"):
        quantize(settings, method="awq", quantization_type="int4", num_calibration_samples=8)


def test_gptq_fallbacks_is_needed():
    from llmcompressor.modifiers.gptq import GPTQModifier

    assert not [name for name in GPTQModifier.model_fields if re.search("fallback|strict|raise|on_error", name)]


def test_gptq_on_one_layer_is_needed():
    import llmcompressor

    source = Path(llmcompressor.__file__).with_name("modifiers") / "gptq" / "__init__.py"
    assert "quantize_weight" not in source.read_text() and not public(llmcompressor, "quantize_weight")


def test_read_saved_recipe_is_needed():
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.recipe import Recipe

    modifier = GPTQModifier(config_groups={"g": preset_name_to_scheme("W4A16", ["Linear"])})
    assert modifier.resolved_config  # which sets an enum in the scheme, as a run does
    with pytest.raises(yaml.constructor.ConstructorError):
        yaml.safe_load(Recipe.create_instance([modifier]).yaml())


def test_extensible_hflm_is_needed():
    from lm_eval.models.huggingface import HFLM

    assert not public(HFLM, "loglikelihood_tokens") and "_loglikelihood_tokens" in vars(HFLM)


def test_read_task_file_is_needed():
    import lm_eval.tasks

    assert not public(lm_eval.tasks, "load_yaml")


def test_lm_eval_without_machine_report_is_needed():
    from lm_eval.evaluator import simple_evaluate

    assert "add_env_info(" in inspect.getsource(simple_evaluate)
    assert not [name for name in inspect.signature(simple_evaluate).parameters if re.search("env|git", name)]


def test_dataset_fingerprint_is_needed():
    import datasets

    assert not public(datasets.Dataset, "fingerprint")


def test_resume_download_is_needed():
    import huggingface_hub

    assert not public(huggingface_hub, "http_get")
    assert not [name for name in inspect.signature(huggingface_hub.hf_hub_download).parameters if "resume" in name]


def test_use_content_md5_is_needed(s3):
    import boto3
    from botocore.config import Config

    config, seen = Config(request_checksum_calculation="when_required"), []
    session = boto3.Session(s3.access_key, s3.secret_key, region_name="us-east-1")
    client = session.client("s3", endpoint_url=s3.endpoint, config=config)
    client.meta.events.register("before-send.s3.*", lambda request, **_: seen.append(request.headers))
    client.put_object(Bucket=s3.bucket, Key="a", Body=b"a")
    assert "Content-MD5" not in seen[0]


def test_jupyter_without_display_is_needed():
    from ipykernel.zmqshell import ZMQDisplayPublisher

    assert not [name for word in ("mute", "suppress", "disable") for name in public(ZMQDisplayPublisher, word)]
