"""What several test modules share: tiny models of real architectures, and ways to call the kit."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shrinklab.data import texts
from shrinklab.data.reader import DataReader
from shrinklab.runtime import kit
from shrinklab.storage.workspace import Workspace

ROOT = kit.ROOT
SHARED = ROOT.parent / "shared" / "data"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="public data sets are not beside this checkout")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
EXTRAS = {
    "granite": {
        "residual_multiplier": 0.22,
        "embedding_multiplier": 1.5,
        "logits_scaling": 2.0,
        "attention_multiplier": 0.1,
    },
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 128},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        "rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    },
}
EXTRAS["granitemoe"] = EXTRAS["granite"] | EXTRAS["mixtral"]
EXTRAS["granitemoehybrid"] = EXTRAS["granitemoe"] | {
    **{"layer_types": ["mamba", "attention"], "shared_intermediate_size": 128, "position_embedding_type": "nope"},
    **{"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 32},
}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
QWEN_3_TOWER = QWEN_TOWER | {"num_position_embeddings": 16, "patch_size": 4}
QWEN_VL = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}}
SIGLIP = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
# Vision-language models: the settings of the language part, and of the tower.
SEEING = {
    "qwen2_vl": (QWEN_VL, {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}),
    "qwen2_5_vl": (QWEN_VL, QWEN_TOWER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [0]}),
    "qwen3_vl": (QWEN_VL, QWEN_3_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (EXTRAS["qwen3_5_text"], QWEN_3_TOWER),
    "qwen3_5_moe": (
        EXTRAS["qwen3_5_text"] | EXTRAS["qwen3_moe"] | {"shared_expert_intermediate_size": 64},
        QWEN_3_TOWER,
    ),
    "gemma3": (EXTRAS["gemma3_text"], SIGLIP | {"image_size": 64, "patch_size": 4, "vision_use_head": False}),
}


def make_tokenizer():
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    raw = tokenizers.ByteLevelBPETokenizer()
    corpus = map(texts.as_text, texts.read_rows(str(kit.BUNDLED / "calibration.jsonl"), "train"))
    raw.train_from_iterator(corpus, vocab_size=640, special_tokens=["<s>", "</s>"], show_progress=False)
    raw.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=raw._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def make_model(folder, model_type="llama", dtype="bfloat16", shard="1GB", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    shape = {
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 16,
    }
    shape |= {"num_key_value_heads": 2, "vocab_size": 768, "max_position_embeddings": 1024, "initializer_range": 0.08}
    shape |= {"tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    if model_type in SEEING:
        text, tower = copy.deepcopy(SEEING[model_type])
        text = shape | text | changes
        parts = {"text_config": text, "vision_config": tower, "tie_word_embeddings": text["tie_word_embeddings"]}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **parts))
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
            (Path(folder) / name).write_text(json.dumps({"patch_size": 4}))
    else:
        settings = shape | copy.deepcopy(EXTRAS.get(model_type, {})) | changes
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("bias"):  # as initialised, these would hide mistakes
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def reader(settings):
    return DataReader(settings.data, Workspace(settings.workspace))


def calibration_text(settings):
    return reader(settings).calibration(settings.calibration)


def heldout_text(settings):
    return reader(settings).heldout(settings.evaluation)


def damage(folder, part="down_proj.weight_scale"):
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    changed = {name: tensor * 4 if part in name else tensor.clone() for name, tensor in tensors.items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flags(**settings):
    return [str(word) for name, value in settings.items() for word in ("-p", name, value)]


def command(*words, **options):
    return _run("-m", "shrinklab", *words, **options)


def python(code, *words, **options):
    return _run("-c", code, *words, **options)


def _run(*words, env=None, cwd=None, check=True):
    result = subprocess.run(
        [sys.executable, *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
    )
    assert not check or result.returncode == 0, result.stderr[-3000:]
    return result


def attach(monkeypatch, connection):
    for name, value in connection.variables().items():
        monkeypatch.setenv(name, value)
