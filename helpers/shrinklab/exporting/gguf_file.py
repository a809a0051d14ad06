"""Write a checkpoint as GGUF, llama.cpp's format.

A Q4_0 or Q8_0 block is 32 codes and one float16 scale. An int4 group or an int8 row is a whole number of such blocks,
so codes are copied and nothing is rounded again. GGUF has no fp8 type, so fp8 weights are widened to float16.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shrinklab.config.schemes import Scheme
from shrinklab.data.tokens import adds_bos
from shrinklab.errors import LabError
from shrinklab.models import loading, model_folder
from shrinklab.models.families import FAMILIES
from shrinklab.records import JsonObject

Type = gguf.GGMLQuantizationType


def write(folder: Path, scheme: Scheme | None, target: Path) -> str:
    """Write a checkpoint of this scheme, or with no scheme a base model. Returns the GGUF type of its weights."""
    config = loading.load_config(folder)
    family = FAMILIES.get(config.model_type)
    if family is None or family.gguf_architecture is None:
        known = ", ".join(each.name for each in FAMILIES.values() if each.gguf_architecture)
        raise LabError(f"GGUF export knows {known}, not {config.model_type}. Serve it with vLLM.")
    if scheme and not scheme.gguf_type:
        raise LabError(f"GGUF has no type for {scheme.name} weights. Serve this model with vLLM.")
    architecture = gguf.MODEL_ARCH[family.gguf_architecture]
    wanted = getattr(Type, str(scheme.gguf_type)) if scheme else Type.F16
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    _describe(writer, config)
    _add_tokenizer(writer, folder, config)
    names, kinds = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), set()
    tensors = {name: value for path in model_folder.weight_files(folder) for name, value in load_file(path).items()}
    for name, tensor in tensors.items():
        if not name.endswith((".weight", ".bias", ".weight_packed")):
            continue
        scales = tensors.get(f"{name.rpartition('.')[0]}.weight_scale") if tensor.ndim == 2 else None
        data, kind = _convert(tensor, scales, wanted)
        if ("q_proj" in name or "k_proj" in name) and family.gguf_interleaves_rope:
            data = data.reshape(-1, 2, _head_size(config) // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(str(names.get_name(name.removesuffix("_packed"), (".weight", ".bias"))), data, raw_dtype=kind)
        kinds.add(kind)
    main = (wanted if wanted in kinds else Type.F16).name
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{main}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return main


def _convert(tensor: torch.Tensor, scales: torch.Tensor | None, wanted: Any) -> tuple[np.ndarray, Any]:
    """Return a tensor's data and its GGUF type, which is `wanted` for a quantized layer that fits its blocks."""
    if tensor.ndim == 1:
        return tensor.float().numpy(), Type.F32
    if scales is None:
        return tensor.half().numpy(), Type.F16
    if wanted == Type.Q4_0:  # eight codes to a word, each stored as code + 8, which is Q4_0's way too
        pairs = tensor.numpy().view(np.uint8)
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1, 32)
        blocks, kind = codes[..., :16] | codes[..., 16:] << 4, Type.Q4_0
    elif wanted == Type.Q8_0 and tensor.shape[1] % 32 == 0:
        blocks, kind = tensor.numpy().view(np.uint8).reshape(len(tensor), -1, 32), Type.Q8_0
    else:
        return (tensor.float() * scales.float()).half().numpy(), Type.F16
    per_block = scales.half().repeat_interleave(blocks.shape[1] // scales.shape[1], 1)[..., None].numpy().view(np.uint8)
    return np.concatenate([per_block, blocks], -1).reshape(len(blocks), -1), kind


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _describe(writer: gguf.GGUFWriter, config: Any) -> None:
    size, rope = _head_size(config), config.rope_parameters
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


def _splitting_rule(description: JsonObject) -> str:
    """Return llama.cpp's name for the way that this tokenizer cuts text into words."""
    rules = json.dumps(description["pre_tokenizer"])
    signs = {'"Digits"': "smollm", r"\\p{N}{1,3}": "llama-bpe", r"|\\p{N}|": "qwen2", '"use_regex": true': "gpt-2"}
    for sign, name in signs.items():
        if sign in rules:
            return name
    raise LabError("GGUF export does not know how this tokenizer splits words. Serve this model with vLLM.")


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Any) -> None:
    tokenizer = loading.load_tokenizer(folder)
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    if description["model"]["type"] != "BPE":
        raise LabError("GGUF export needs a BPE tokenizer. Serve this model with vLLM.")
    tokens, types = [f"[PAD{i}]" for i in range(config.vocab_size)], [gguf.TokenType.UNUSED] * config.vocab_size
    sentencepiece = description["model"]["byte_fallback"]
    for token, index in description["model"]["vocab"].items():
        is_byte = sentencepiece and len(token) == 6 and token.startswith("<0x")
        tokens[index], types[index] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in description["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    if sentencepiece:  # its ids are in the order of its merges
        writer.add_token_scores([-float(index) for index in range(len(tokens))])
    else:
        writer.add_tokenizer_pre(_splitting_rule(description))
        writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    writer.add_add_bos_token(adds_bos(tokenizer))
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
