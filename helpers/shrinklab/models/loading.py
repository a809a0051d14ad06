"""Loading models and tokenizers."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    CompressedTensorsConfig,
)

from shrinklab import compat
from shrinklab.data.tokens import FIXED_DATE
from shrinklab.errors import LabError, first_line
from shrinklab.models import experts, model_folder, soundness
from shrinklab.runtime import arithmetic, device
from shrinklab.storage.atomic import read_json

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
SAFELY = {"trust_remote_code": False, "local_files_only": True}


def load_config(folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, **SAFELY)
    except (OSError, ValueError, TypeError, KeyError, StrictDataclassError) as error:
        cause = first_line(error.__cause__ or error)
        raise LabError(f"transformers cannot use {folder / 'config.json'} ({cause}). Correct that file.") from error


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=load_config(folder), **SAFELY)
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


def auto_class(config: Any) -> Any:
    """Return the transformers class that builds the whole of this model, with any vision tower."""
    sees = any(name.endswith("ForConditionalGeneration") for name in config.architectures or ())
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def empty_model(folder: Path) -> Any:
    """Build a model with no values, whose layers are named as those of `load_for_quantizing`."""
    config = load_config(folder)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    experts.unstack(model)
    return model


def load_model(
    folder: Path, dtype: torch.dtype | str | None = None, dequantize: bool = True, config: Any = None
) -> Any:
    """Load a model into the host's memory: in its own dtype if a GPU has bfloat16, and otherwise in float32.

    `config` stands in for the folder's own, and may leave some of the stored weights out.
    """
    arithmetic.limit_threads()
    native = device.has_gpu() and device.gpu_has_bfloat16()
    options: dict[str, Any] = {"dtype": dtype or ("auto" if native else torch.float32), "config": config}
    config, stored = config or load_config(folder), [tensor.name for tensor in model_folder.tensors(folder)]
    with ExitStack() as stack:
        if quantized := hasattr(config, "quantization_config"):
            options["quantization_config"] = CompressedTensorsConfig(dequantize=dequantize)
            if any(map(experts.STORED_SEPARATELY.search, stored)):
                options["key_mapping"] = experts.NAMES_IN_MEMORY
                stack.enter_context(compat.keeping_experts_quantized(experts.unstack))
        model, report = auto_class(config).from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True, **options, **SAFELY
        )
    _require_every_weight(folder, report)
    experts.run_only_the_chosen(model)
    unread = {*report["unexpected_keys"], *compat.skipped_on_loading(model, stored)}
    model.unread_tensors = sorted(name for name in unread if not model_folder.is_recomputed(name))
    if not quantized and not options["config"]:
        _require_config_explains(folder, model, [n for n in model.unread_tensors if n in report["unexpected_keys"]])
    return model.eval().requires_grad_(False)


def _require_every_weight(folder: Path, report: dict[str, Any]) -> None:
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise LabError(
            f"{folder / 'config.json'} gives {name} the shape {list(expected)}, but it is stored as {list(stored)}. "
            "Use the config.json that was saved with the weights."
        )
    if missing := sorted(report["missing_keys"]):
        raise LabError(
            f"{folder} lacks {len(missing)} tensors that its config.json calls for, such as {missing[0]}. "
            "Fetch or make the model again."
        )


def _require_config_explains(folder: Path, model: Any, unexpected: list[str]) -> None:
    """Refuse stored weights that belong in the model's own computation, but that its config leaves out."""
    config, modules = model.config.get_text_config(), dict(model.named_modules())
    stored = model_folder.tensors(folder)
    drafts = getattr(config, "num_nextn_predict_layers", 0)  # blocks after the last, which only draft tokens
    for name in unexpected:
        block = re.match(r"(.*?)\.(\d+)\.", name)
        if block and drafts and int(block[2]) >= config.num_hidden_layers:
            continue
        inside = name.rpartition(".")[0] in modules.keys() - {""} or (block and block[1] in modules)
        if inside or name not in (tensor.name for tensor in stored):
            raise LabError(
                f"{folder} stores {name}, but the model that its config.json describes has no place for it. "
                "Use the config.json that was saved with the weights."
            )
    head = model.get_output_embeddings().weight
    if getattr(model.config, "tie_word_embeddings", False) and head is not model.get_input_embeddings().weight:
        raise soundness.tied_head_differs(folder, "lm_head.weight")


def unread_tensors(model: Any) -> list[str]:
    """Name the stored tensors that a loaded model does not hold, such as a head that drafts later tokens."""
    return model.unread_tensors


def load_for_quantizing(folder: Path, dtype: torch.dtype | str | None = None) -> Any:
    """Load a source model into the host's memory, with any experts as Linear layers."""
    model = load_model(folder, dtype)
    experts.unstack(model)
    return model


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
