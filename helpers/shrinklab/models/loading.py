"""Loading models and tokenizers."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

from shrinklab import compat
from shrinklab.data.tokens import FIXED_DATE
from shrinklab.errors import LabError, first_line
from shrinklab.runtime import arithmetic, device
from shrinklab.storage.atomic import read_json

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
SAFELY = {"trust_remote_code": False, "local_files_only": True}


def load_config(folder: Path) -> Any:
    return AutoConfig.from_pretrained(folder, **SAFELY)


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, **SAFELY)
    except (OSError, ValueError, TypeError) as error:
        raise LabError(f"{folder} has no usable tokenizer ({first_line(error)}). Add its tokenizer files.") from error
    if (template := folder / "chat_template.json").exists() and not tokenizer.chat_template:
        tokenizer.chat_template = read_json(template)["chat_template"]
    return tokenizer


def as_prompt(tokenizer: Any, question: str) -> str:
    """Put a question in the model's chat format, special tokens included."""
    if not tokenizer.chat_template:
        return tokenizer.decode(tokenizer(f"Question: {question}\nAnswer:").input_ids)
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **FIXED_DATE)


def require_same_tokenizer(folder: Path, base_tokenizer: Any) -> None:
    chats = [each(as_prompt(each, "Say hello.")).input_ids for each in (load_tokenizer(folder), base_tokenizer)]
    if chats[0] != chats[1]:
        raise LabError(f"{folder} renders a chat differently from its base model. Quantize again to restore its files.")


def load_model(folder: Path, dtype: torch.dtype | str | None = None, dequantize: bool = True) -> Any:
    """Load a model into the host's memory: in its own dtype if a GPU has bfloat16, and otherwise in float32."""
    arithmetic.limit_threads()
    native = device.has_gpu() and device.gpu_has_bfloat16()
    options: dict[str, Any] = {"dtype": dtype or ("auto" if native else torch.float32)}
    if "quantization_config" in read_json(folder / "config.json"):
        options["quantization_config"] = CompressedTensorsConfig(dequantize=dequantize)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **options, **SAFELY
    )
    if missing := sorted(report["missing_keys"]):
        raise LabError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}. Fetch or make the model again.")
    return model.eval().requires_grad_(False)


def load_for_inference(folder: Path, dtype: torch.dtype | None = None) -> Any:
    """Load a model onto the device. A GPU with no bfloat16 gets float16, in which vLLM would serve the model there.

    Quantized weights are moved as they are stored, and decompressed on the device. transformers would decompress them
    on the host, and leave them in an offload cache that `.to` does not move.
    """
    if device.has_gpu() and not device.gpu_has_bfloat16():
        dtype = dtype or torch.float16
    model = load_model(folder, dtype, dequantize=False).to(device.current())
    if compressed := [each for each in model.modules() if getattr(each, "quantization_status", None) == "compressed"]:
        from compressed_tensors.compressors import decompress_module

        compat.keep_compressed(model)
        for layer in compressed:
            decompress_module(layer)
    return model
