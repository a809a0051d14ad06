"""Read checkpoints as vLLM does before it loads their weights, and print what was understood, as JSON.

tests/test_readers.py runs this with older releases of transformers and compressed-tensors, and calls `understood` with
the kit's own.
"""

import json
import sys

import compressed_tensors
import transformers
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig

TEXT = "In 1874 the river, they said, ran dry.<tool>\n\n  Twice!</s>"
NUMBER_FORMAT = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"}


def number_format(stored):
    return QuantizationArgs.model_validate(stored).model_dump(mode="json", include=NUMBER_FORMAT, exclude_none=True)


def number_formats(quantization):
    CompressionFormat(quantization["format"])
    QuantizationConfig.model_validate(quantization)
    groups = {**quantization["config_groups"], "model": quantization}
    return {
        f"{name} {part}": number_format(group[part])
        for name, group in groups.items()
        for part in ("weights", "input_activations", "kv_cache_scheme")
        if group.get(part)
    }


def rope_frequencies(config):
    """Return the rotary frequencies that this transformers builds from the config, to six digits."""
    buffers = transformers.AutoModel.from_config(config).named_buffers()
    tables = {tuple(f"{value:.5e}" for value in table.tolist()) for name, table in buffers if name.endswith("inv_freq")}
    assert tables
    return sorted(map(list, tables))


def understood(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": TEXT}]
    transformers.GenerationConfig.from_pretrained(folder)
    return {
        "dtype": str(config.torch_dtype),
        "tied": config.tie_word_embeddings,
        "formats": number_formats(config.quantization_config) if hasattr(config, "quantization_config") else None,
        "rope": rope_frequencies(config),
        "tokens": tokenizer(TEXT).input_ids,
        "plain": tokenizer.decode(tokenizer(TEXT).input_ids, skip_special_tokens=True),
        "chat": tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
        "end": tokenizer.eos_token_id,
    }


def understood_or_refused(folder):
    try:
        return understood(folder)
    except Exception as error:
        return {"refused": repr(error)}


if __name__ == "__main__":
    versions = {"transformers": transformers.__version__, "compressed-tensors": compressed_tensors.__version__}
    print(json.dumps({"versions": versions, "read": [understood_or_refused(folder) for folder in sys.argv[1:]]}))
