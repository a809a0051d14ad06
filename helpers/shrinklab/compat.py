"""Every use of a dependency's private API, and every patch of a dependency.

Each docstring gives the reason. tests/test_compat.py has a test for each function that fails once a newer release makes
it needless. Imports are inside the functions, since a pod installs only the libraries that its step uses.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from unittest.mock import patch

if TYPE_CHECKING:
    from torch import Tensor, nn


def onednn_linear(x: "Tensor", weight: "Tensor", bias: "Tensor | None") -> "Tensor":
    """Run a float32 linear layer on oneDNN. torch's public route is MKL, which leaves an AMD's AVX-512 unused."""
    import torch

    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def int8_matmul(a: "Tensor", b: "Tensor") -> "Tensor":
    """Multiply int8 matrices into int32. torch's public product of two int8 matrices overflows in int8."""
    import torch

    return torch._int_mm(a, b)


def decoder_blocks(model: Any) -> "list[nn.Module]":
    """List the repeated blocks of a model of any architecture. transformers names their class only privately."""
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def skipped_on_loading(model: Any, stored: list[str]) -> list[str]:
    """List the stored tensors that an architecture never loads. transformers leaves them out of its loading report."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    held = model.state_dict().keys()
    return [name for name in stored if name not in held and any(re.search(each, name) for each in patterns)]


@contextmanager
def keeping_experts_quantized(unstack: Callable[[Any], None]) -> Iterator[None]:
    """Make `from_pretrained` load a checkpoint's experts into the Linear layers that `unstack` gives the empty model.

    transformers decompresses experts and stacks them, so their activations are never rounded. It knows only some
    formats and families, and leaves the others' experts random.
    """
    from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer as Quantizer

    prepare, update = Quantizer._process_model_before_weight_loading, Quantizer.update_weight_conversions

    def prepare_unstacked(quantizer: Any, model: Any, **options: Any) -> None:
        unstack(model)
        prepare(quantizer, model, **options)

    def without_stacking(quantizer: Any, conversions: list[Any], model: Any) -> list[Any]:
        kept = [each for each in conversions if not any("experts.*" in source for source in each.source_patterns)]
        return update(quantizer, kept, model)

    changes: Any = {
        "_process_model_before_weight_loading": prepare_unstacked,
        "update_weight_conversions": without_stacking,
    }
    with patch.multiple(Quantizer, **changes):
        yield


def transformers_reads_experts(config: Any, stored: list[str]) -> bool:
    """Tell whether `from_pretrained` alone can load experts with these stored names. It has no call that says so.

    It needs a conversion that stacks the family's experts, and knows neither zero points nor a second scale.
    """
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    conversions = get_checkpoint_conversion_mapping(config.get_text_config().model_type) or ()
    stacks = any("experts.*" in source for each in conversions for source in each.source_patterns)
    known = ("weight", "weight_packed", "weight_scale", "weight_shape")
    return stacks and all(name.rpartition(".")[2] in known for name in stored)


READER_HINT = "experts_for_transformers"  # the name of a config group that quantizes no layer


def describe_unpacked_experts(quantization: dict[str, Any], stored: list[str]) -> None:
    """Add a config group from which transformers learns that the experts are stored as `weight` and `weight_scale`.

    It expects packed experts unless their group is FP8, so it could not load int8 or unquantized ones. It takes
    the first group with "experts" in a pattern, and then only multiplies weights by any scales. No layer matches this.
    """
    groups = quantization["config_groups"]
    floats = all((each.get("weights") or {}).get("type") == "float" for each in groups.values())
    unpacked = [name for name in stored if re.search(r"\.experts\.\d+\.\w+\.weight$", name)]
    if unpacked and not (floats and f"{unpacked[0]}_scale" in stored):
        weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
        hint = {"targets": [f"re:^{READER_HINT}$"], "weights": weights, "format": quantization["format"]}
        quantization["config_groups"] = {READER_HINT: hint, **groups}


def keep_compressed(model: Any) -> None:
    """Stop a model that was loaded with `dequantize=False` from decompressing itself on its first forward pass."""
    model.ct_decompress_hook.remove()


def remove_forward_wrappers(module: "nn.Module") -> None:
    """Make each part of a copied module use its class's `forward`.

    compressed-tensors puts a wrapper on each instance, which fake-quantizes, and has no call that takes it off.
    """
    for part in module.modules():
        vars(part).pop("forward", None)


@contextmanager
def awq_without_a_gpu() -> Iterator[None]:
    """Stop llmcompressor's AWQ from pinning its cache in memory, which fails on a machine with no GPU driver."""
    from llmcompressor.pipelines.cache import IntermediatesCache

    with patch.object(IntermediatesCache, "pin_memory", lambda *_: None):
        yield


@contextmanager
def gptq_fallbacks() -> Iterator[list[str]]:
    """Collect a message for each layer that llmcompressor's GPTQ rounds plainly. It reports these only in its log."""
    from loguru import logger

    messages: list[str] = []
    sink = logger.add(messages.append, filter=lambda entry: "Hessian inversion failed" in entry["message"])
    try:
        yield messages
    finally:
        logger.remove(sink)


def gptq_on_one_layer(W: "Tensor", H: "Tensor", scales: "Tensor", dampening: float) -> "Tensor":
    """Run llmcompressor's GPTQ on one matrix, with one 4-bit scale a row. Its public API takes only whole models."""
    import torch
    from compressed_tensors.quantization import QuantizationArgs
    from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

    arguments = QuantizationArgs(num_bits=4, strategy="channel", symmetric=True)
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    batched = (W[None].clone(), H[None].clone(), scales[None], zeros[None])
    return quantize_weight(*batched, None, arguments, 128, dampening)[0][0]


def read_saved_recipe(path: Path) -> Any:
    """Read llmcompressor's recipe.yaml. It writes some enums as Python calls, which no safe loader reads."""
    import yaml

    class EnumsAsText(yaml.SafeLoader):
        pass

    EnumsAsText.add_multi_constructor("tag:yaml.org,2002:python/object/apply:", lambda _, __, node: node.value[0].value)
    return yaml.load(path.read_bytes(), EnumsAsText)


@functools.cache
def extensible_hflm() -> Any:
    """Return lm-eval's transformers model, with a public name for the private method that the kit overrides.

    It is the only one that sees a request as tokens.
    """
    from lm_eval.models.huggingface import HFLM

    class ExtensibleHFLM(HFLM):
        def score_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
            return super()._loglikelihood_tokens(requests, **kwargs)

        def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
            return self.score_tokens(requests, **kwargs)

    return ExtensibleHFLM


def read_task_file(path: Path) -> dict[str, Any]:
    """Read an lm-eval task file with its includes and functions. lm-eval's public loader also fetches the data."""
    from lm_eval.tasks._yaml_loader import load_yaml

    return load_yaml(path, recursive=True)


def lm_eval_without_machine_report() -> AbstractContextManager[Any]:
    """Stop lm-eval from running git and pip to describe the machine, which takes seconds and prints git's errors."""
    return patch.multiple("lm_eval.evaluator", get_git_commit_hash=str, add_env_info=id)


def dataset_fingerprint(dataset: Any) -> str:
    """Return the hash that `datasets` keeps of a data set's content. It has no public accessor."""
    return dataset._fingerprint


def resume_download(url: str, output: BinaryIO, size: int) -> None:
    """Append the rest of a Hub file to `output`. The public `hf_hub_download` starts an interrupted file again."""
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers

    http_get(url, output, resume_size=output.tell(), headers=build_hf_headers(), expected_size=size)


def use_content_md5(client: Any) -> None:
    """Make an S3 client send Content-MD5, which every store checks, and no newer checksum, which older ones refuse.

    boto3 has no option for Content-MD5, and adds a CRC32 to a bulk delete whatever its configuration says.
    """
    from botocore.utils import calculate_md5

    def add_md5(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
        context.pop("checksum", None)
        params["headers"].pop("x-amz-sdk-checksum-algorithm", None)
        params["headers"]["Content-MD5"] = calculate_md5(params["body"])

    for operation in ("PutObject", "UploadPart", "DeleteObjects"):
        client.meta.events.register(f"before-call.s3.{operation}", add_md5)


def jupyter_without_display() -> AbstractContextManager[Any]:
    """Drop what libraries display in Jupyter, where their progress bars are widgets that no redirection catches."""
    return patch("ipykernel.zmqshell.ZMQDisplayPublisher.publish")
