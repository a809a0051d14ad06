"""Write a model as GGUF, llama.cpp's format. All is decided from the model's own files."""

import errno
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shrinklab.data.splits import listed
from shrinklab.errors import LabError
from shrinklab.exporting import gguf_tokenizer, gguf_weights
from shrinklab.exporting.gguf_weights import Converted
from shrinklab.models import loading, model_folder
from shrinklab.models.families import FAMILIES
from shrinklab.runtime.progress import say

# llama.cpp rounds activations and its cache in its own way, and works out RoPE's frequencies.
NOT_NEEDED = ("input_scale", "input_zero_point", "input_global_scale", "q_scale", "k_scale", "v_scale", "inv_freq")
FILE_TYPES = {"MXFP4": "MOSTLY_MXFP4_MOE", "F32": "ALL_F32"}


def write(folder: Path, target: Path) -> str:
    """Write a checkpoint or a base model. Returns the GGUF types of its blocks' matrices, the commonest first."""
    config = loading.load_config(folder)
    family = FAMILIES.get(config.model_type)
    if family is None or family.gguf_architecture is None:
        known = ", ".join(each.name for each in FAMILIES.values() if each.gguf_architecture)
        raise LabError(f"GGUF export and llama.cpp's server take {known}, not {config.model_type}. Serve it with vLLM.")
    architecture = gguf.MODEL_ARCH[family.gguf_architecture]
    names, kinds = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), Counter[str]()
    with closing(gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        _describe(writer, config)
        gguf_tokenizer.add(writer, folder, config)
        for name, (data, kind) in _tensors(folder, config):
            if ("q_proj" in name or "k_proj" in name) and family.gguf_interleaves_rope:
                data = data.reshape(-1, 2, _head_size(config) // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
            if not (known_as := names.get_name(name, (".weight", ".bias"))):
                raise gguf_weights.cannot_express(f"the tensor {name}")
            writer.add_tensor(known_as, data, raw_dtype=kind)
            kinds[kind.name] += data.ndim > 1 and known_as.startswith("blk.")
        used = [kind for kind, count in kinds.most_common() if count]
        writer.add_file_type(gguf.LlamaFileType[FILE_TYPES.get(used[0], f"MOSTLY_{used[0]}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if sum(tensor.nbytes for tensor in writer.tensors[0].values()) > shutil.disk_usage(target.parent).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return " and ".join(used)


def _tensors(folder: Path, config: Any) -> Iterator[tuple[str, Converted]]:
    """Convert each tensor that the config calls for. Any other is refused, or named if the model does not read it."""
    formats = gguf_weights.weight_formats(getattr(config, "quantization_config", None) or {})
    model_folder.tensors(folder)  # refuses a file that is cut short
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for path in model_folder.weight_files(folder):
        for name, tensor in load_file(path).items():
            layer, _, part = name.rpartition(".")
            layers[layer][part] = tensor
    expected = loading.empty_model(folder).state_dict()
    if config.tie_word_embeddings and "lm_head" not in layers:
        del expected["lm_head.weight"]
    left_out = _left_out(layers, set(expected))
    for name, model_tensor in expected.items():
        layer, _, part = name.rpartition(".")
        if part == "weight":
            yield name, gguf_weights.convert(layer, layers[layer], model_tensor.shape, formats)
        elif part in layers[layer]:
            yield name, gguf_weights.unquantized(name, layers[layer][part], model_tensor.shape)
        else:
            raise LabError(f"The files lack {name}. Fetch or make the model again.")
    if left_out:
        say(f"Left out of the GGUF, since llama.cpp does not read them: {listed(left_out)}.")


def _left_out(layers: dict[str, dict[str, torch.Tensor]], expected: set[str]) -> list[str]:
    """List the stored tensors that llama.cpp can do without. Refuses any other that the config does not call for."""
    left_out, modules = [], ("model.layers.", *(f"{name.rpartition('.')[0]}." for name in expected))
    for layer, parts in layers.items():
        is_weighted = f"{layer}.weight" in expected
        for part in parts:
            name = f"{layer}.{part}".lstrip(".")
            if name in expected or (is_weighted and part in (*gguf_weights.PARTS, *gguf_weights.NO_PLACE_FOR)):
                continue
            if part not in NOT_NEEDED and name.startswith(modules):
                raise LabError(
                    f"GGUF has no place for {name}, which config.json does not call for. Restore the config.json that "
                    "came with these weights, or serve the model with vLLM."
                )
            left_out.append(f"each {part}" if part in NOT_NEEDED else name)
    return sorted(set(left_out))


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _describe(writer: gguf.GGUFWriter, config: Any) -> None:
    size, rope = _head_size(config), config.rope_parameters
    if config.model_type == "qwen3" and config.attention_bias:
        raise gguf_weights.cannot_express("Qwen 3 with attention_bias")
    if config.hidden_act != "silu":
        raise LabError(f"llama.cpp runs this family with silu, not {config.hidden_act}. Serve this model with vLLM.")
    # llama.cpp has no sliding window for these layouts. It agrees with transformers as far as the window reaches.
    writer.add_context_length(getattr(config, "sliding_window", None) or config.max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy())
    elif rope["rope_type"] != "default":
        raise LabError(f"GGUF export does not handle the {rope['rope_type']} kind of RoPE. Serve this model with vLLM.")
    if config.model_type == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
