"""Loading models and tokenizers."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

from shrinklab.data.tokens import FIXED_DATE
from shrinklab.errors import LabError, first_line
from shrinklab.runtime.device import has_gpu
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
    """Load a model on the CPU as stock transformers does: in float32, or in its own dtype if there is a GPU."""
    options: dict[str, Any] = {"dtype": dtype or ("auto" if has_gpu() else torch.float32)}
    if "quantization_config" in read_json(folder / "config.json"):
        options["quantization_config"] = CompressedTensorsConfig(dequantize=dequantize)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **options, **SAFELY
    )
    if missing := sorted(report["missing_keys"]):
        raise LabError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}. Fetch or make the model again.")
    return model.eval().requires_grad_(False)
