"""Measure the stages at Granite 3.2 2B's shapes on the simulated GPU, with no values. Prints the peaks as JSON.

    python -m rigs.granite_shapes FOLDER CARD TYPE [MODEL_TYPE]

A model type gives the shapes of a model of that family with 2 to 3 billion parameters. Routing needs values, so no
mixture of experts can be measured here.

The weights are sparse files of zeros. Every block takes the same memory, so `matched` is stopped after its first;
the prompt's pass is a generation's peak, so answers are stopped after two tokens.
"""

from rigs import simulated_gpu as gpu  # isort: skip

import contextlib
import json
import math
import struct
import sys
from pathlib import Path
from unittest.mock import patch

import kit
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from lm_eval.api.instance import Instance
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.granite import GRANITE
from shrinklab.config.schemes import SCHEMES
from shrinklab.config.settings import Settings
from shrinklab.evaluation import cached_model, closeness, scorer
from shrinklab.models import layers, loading
from shrinklab.quantization.matched.fitter import Fitter
from shrinklab.quantization.matched.modifier import MatchedModifier
from shrinklab.runtime import device
from shrinklab.workflows import check_memory

GRANITE_4 = {"vocab_size": 100352, "mamba_n_heads": 64, "mamba_d_head": 64, "mamba_d_state": 128}
GRANITE_4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 8192}
QWEN_3_5 = {"num_hidden_layers": 24, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPES = {
    "granite": GRANITE,
    "granitemoehybrid": GRANITE | GRANITE_4 | {"layer_types": (["mamba"] * 9 + ["attention"]) * 4},
    "qwen3_5_text": GRANITE | QWEN_3_5 | {"vocab_size": 248320, "head_dim": 256, "linear_num_value_heads": 16},
}
PROMPT_TOKENS = 1500  # allowed for the longest five-shot GSM8K prompt
STORED = {torch.bfloat16: "BF16", torch.int8: "I8", torch.int32: "I32", torch.int64: "I64"}
STORED[torch.float8_e4m3fn] = "F8_E4M3"


def write_model(folder, model_type, preset=None):
    """Write a checkpoint that takes no disk. Only the shapes that packed layers store have values."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **SHAPES[model_type]), dtype=torch.bfloat16
        )
    model.config.save_pretrained(folder)
    if preset:
        groups = {"group_0": preset_name_to_scheme(preset, ["Linear"])}
        apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=layers.to_ignore(model)))
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        compressor.update_config(folder)
    header, shapes, end = {}, {}, 0
    for name, tensor in model.state_dict().items():
        if name.endswith("weight_shape"):
            layer = model.get_submodule(name.removesuffix(".weight_shape"))
            shapes[end] = struct.pack("<2q", layer.out_features, layer.in_features)
        if name != "lm_head.weight":
            start, end = end, end + math.prod(tensor.shape) * tensor.itemsize
            header[name] = {"dtype": STORED[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
        for offset, shape in shapes.items():
            file.seek(8 + len(text) + offset)
            file.write(shape)
    return folder


class FirstBlockDone(Exception):
    pass


def quantize(folder, preset, calibration):
    model = loading.load_for_quantizing(folder, "auto")
    modifier = MatchedModifier(scheme=preset, ignore=layers.to_ignore(model))
    modifier.initialize_quantization(model)
    stock = Fitter.__init__

    def start(self, run, block, sublayer, index):
        if index:
            raise FirstBlockDone
        stock(self, run, block, sublayer, index)

    rows = [torch.arange(calibration.max_seq_length)] * calibration.num_calibration_samples
    with patch.object(Fitter, "__init__", start), contextlib.suppress(FirstBlockDone):
        modifier.fit(model, rows)


def evaluate(folder):
    model, tokenizer = cached_model.load(folder), kit.make_tokenizer()
    rows, reference = [list(range(512))], folder / "reference.safetensors"
    closeness.save_reference(model, rows, reference)
    closeness.measure(model, rows, reference)
    reference.unlink()
    prompts = ["~" * (PROMPT_TOKENS - 10 * index) for index in range(16)]  # this tokenizer spends a token on each
    requests = [Instance("generate_until", {}, (prompt, {"until": [], "max_gen_toks": 2}), 0) for prompt in prompts]
    scorer.SharedPrefixLM(model, tokenizer).generate_until(requests)


def main(folder, card_name, quantization_type, model_type="granite"):
    card, preset = getattr(gpu, card_name), SCHEMES[quantization_type].preset
    settings = Settings.of(profile="workshop", quantization_type=quantization_type)
    base = write_model(Path(folder) / "base", model_type)
    quantized = write_model(Path(folder) / "quantized", model_type, preset)
    work = check_memory.Workload(settings.recipe, settings.calibration, settings.evaluation)
    config, results = json.loads((base / "config.json").read_text()), {}
    stages = {
        "quantize": (
            lambda: quantize(base, preset, settings.calibration),
            check_memory.quantizing(config, work, card.has_bfloat16),
        ),
        "evaluate": (lambda: evaluate(quantized), check_memory.evaluating(config, work)),
    }
    for name, (run, need) in stages.items():
        device.release_memory()
        gpu.insert(card, meta=True)
        run()
        results[name] = {**gpu.COUNTS, "estimate": need.peak}
        print(name, results[name], file=sys.stderr, flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
