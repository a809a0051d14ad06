"""A model of Granite 3.2 2B's shape with random weights, which takes the real one's time and memory."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GraniteConfig

from shrinklab.runtime import device

GRANITE = {
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49155,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}
MULTIPLIERS = {"attention_multiplier": 1 / 64, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}


def write(folder: Path, tokenizer: Any) -> None:
    """Save the model with this tokenizer, whose vocabulary must be no larger than Granite's."""
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    with device.current():
        config = GraniteConfig(**GRANITE, **MULTIPLIERS, **special)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    device.release_memory()
