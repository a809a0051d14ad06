"""Spelling a checkpoint's configs so that a cluster's older vLLM reads them as the kit does. No weight changes.

vLLM 0.8 to 0.18 read them with transformers 4 and compressed-tensors 0.9.3 or later.
"""

from pathlib import Path
from typing import Any

from shrinklab.records import JsonObject
from shrinklab.storage.atomic import read_json, write_json


def rewrite_model_config(folder: Path, loaded: Any) -> None:
    """Add to config.json what transformers 4 would miss, and drop what compressed-tensors would refuse.

    `loaded` is the model's config object, which has the values that the source's file left to defaults.
    """
    config = read_json(folder / "config.json")
    # Without `torch_dtype`, vLLM takes the weights for float32, and may serve a bfloat16 model in float16.
    config["torch_dtype"] = str(loaded.dtype).removeprefix("torch.")
    config.setdefault("tie_word_embeddings", getattr(loaded, "tie_word_embeddings", False))
    config = _rope_for_transformers_4(config.get("rope_parameters") or {}) | config
    for group in config.get("quantization_config", {}).get("config_groups", {}).values():
        # With no groups, `actorder` tells only in which order GPTQ rounded, and releases up to 0.15 refuse it.
        if (weights := group.get("weights")) and weights.get("strategy") not in ("group", "tensor_group"):
            weights.pop("actorder", None)
    write_json(folder / "config.json", config)


def _rope_for_transformers_4(rope: JsonObject) -> JsonObject:
    """Return `rope_parameters` as the keys that transformers 4 reads. Without them it silently uses a default theta."""
    if rope.get("full_attention"):  # a set for each kind of layer, as in Gemma 3
        sliding = rope.get("sliding_attention") or {}
        local = {"rope_local_base_freq": sliding["rope_theta"]} if "rope_theta" in sliding else {}
        return _rope_for_transformers_4(rope["full_attention"]) | local
    keys: JsonObject = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = {name: value for name, value in rope.items() if name not in keys}
    return keys


def rewrite_tokenizer_config(folder: Path) -> None:
    """Respell a tokenizer_config.json that transformers 5 wrote. One that transformers 4 wrote is left as it is."""
    path = folder / "tokenizer_config.json"
    if not path.exists():
        return
    config = dict(before := read_json(path))
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 has this key for a mapping
        tokens = config.pop("extra_special_tokens")
        config["additional_special_tokens"] = tokens or config.get("additional_special_tokens") or []
    if config != before:
        write_json(path, config)
