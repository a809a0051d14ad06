"""Spelling a checkpoint's configs so that a cluster's older vLLM reads them as the kit does. No weight changes.

vLLM 0.8 to 0.18 read them with transformers 4 and compressed-tensors 0.9.3 or later.
"""

from pathlib import Path
from typing import Any

from shrinklab.records import JsonObject
from shrinklab.storage.atomic import read_json, write_json


def complete_model_config(folder: Path, loaded: Any) -> None:
    """Add to config.json the values that the source's file left to defaults. `loaded` is the model's config object."""
    config = read_json(folder / "config.json")
    config["torch_dtype"] = str(loaded.dtype).removeprefix("torch.")
    config.setdefault("tie_word_embeddings", getattr(loaded, "tie_word_embeddings", False))
    write_json(folder / "config.json", config)


def respellings(folder: Path) -> dict[Path, JsonObject]:
    """Return the new content of each config file that an older reader would misread or refuse as it is."""
    spellers = {folder / "config.json": _model_config, folder / "tokenizer_config.json": _tokenizer_config}
    respelled = {path: spell(read_json(path)) for path, spell in spellers.items() if path.exists()}
    return {path: config for path, config in respelled.items() if config != read_json(path)}


def respell(folder: Path) -> list[Path]:
    """Rewrite the config files that need it, and list them."""
    return [write_json(path, config) for path, config in respellings(folder).items()]


def _model_config(config: JsonObject) -> JsonObject:
    """Add what transformers 4 would miss, and drop what compressed-tensors would refuse."""
    # Without `torch_dtype`, vLLM takes the weights for float32, and may serve a bfloat16 model in float16.
    if dtype := config.get("dtype"):
        config.setdefault("torch_dtype", dtype)
    for group in config.get("quantization_config", {}).get("config_groups", {}).values():
        # With no groups, `actorder` tells only in which order GPTQ rounded, and releases up to 0.15 refuse it.
        weights = group.get("weights") or {}
        if weights.get("actorder") and weights.get("strategy") != "group":
            del weights["actorder"]
        # 0.12, which vLLM 0.13 has, refuses these keys. Only the MX formats, which it lacks, do not imply them.
        for part in filter(None, (weights, group.get("input_activations"))):
            if part.get("scale_dtype") != "torch.uint8":
                for key in ("scale_dtype", "zp_dtype"):
                    if part.get(key):
                        del part[key]
    if text := config.get("text_config"):
        config["text_config"] = _rope_for_transformers_4(text.get("rope_parameters") or {}) | text
    if config.get("model_type") == "granitemoehybrid" and (kinds := config.get("layer_types")):
        older = {"linear_attention": "mamba", "full_attention": "attention"}  # transformers 5 reads both spellings
        config["layer_types"] = [older.get(kind, kind) for kind in kinds]
    return _rope_for_transformers_4(config.get("rope_parameters") or {}) | config


def _rope_for_transformers_4(rope: JsonObject) -> JsonObject:
    """Return `rope_parameters` as the keys that transformers 4 reads. Without them it silently uses a default theta."""
    if rope.get("full_attention"):  # a set for each kind of layer, as in Gemma 3
        sliding = rope.get("sliding_attention") or {}
        local = {"rope_local_base_freq": sliding["rope_theta"]} if "rope_theta" in sliding else {}
        return _rope_for_transformers_4(rope["full_attention"]) | local
    keys: JsonObject = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        keys["rope_scaling"] = {name: value for name, value in rope.items() if name not in keys}
    return keys


def _tokenizer_config(config: JsonObject) -> JsonObject:
    """Respell a tokenizer_config.json that transformers 5 wrote. One that transformers 4 wrote is left as it is."""
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 has this key for a mapping
        tokens = config.pop("extra_special_tokens")
        config["additional_special_tokens"] = tokens or config.get("additional_special_tokens") or []
    return config
