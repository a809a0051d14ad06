"""One contender's run, in a process of its own: python -m benchmarks.contenders JOB.json

The clock covers loading to saving, and no imports. The peers are written as their own examples write them.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Job = dict[str, Any]


def ours(job: Job) -> Callable[[], None]:
    import shrinklab.quantization.saving  # noqa: F401
    from shrinklab.api.quantize import quantize
    from shrinklab.config.settings import Settings

    def run() -> None:
        quantize(Settings.of(**job["settings"])).path.rename(job["out"])

    return run


def stock(job: Job) -> Callable[[], None]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.autoround import AutoRoundModifier
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    from shrinklab import compat
    from shrinklab.config.schemes import SCHEMES
    from shrinklab.models.families import FAMILIES
    from shrinklab.runtime.device import has_gpu

    scheme = preset_name_to_scheme(SCHEMES[job["type"]].preset, ["Linear"])
    if job["type"] == "int4":
        scheme.weights.group_size = job["group_size"]
    target = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    recipes: dict[str, Callable[[], list[Any]]] = {
        "gptq": lambda: [GPTQModifier(**target, dampening_frac=0.1, weight_observer="mse")],
        "smooth": lambda: [
            SmoothQuantModifier(smoothing_strength=0.7, mappings=FAMILIES["llama"].smoothing_mappings),
            GPTQModifier(**target, dampening_frac=0.1),
        ],
        "awq": lambda: [AWQModifier(), QuantizationModifier(**target)],
        "autoround": lambda: [AutoRoundModifier(**target, iters=200, batch_size=1, enable_torch_compile=False)],
        "rtn": lambda: [QuantizationModifier(**target)],
    }

    def run() -> None:
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(job["base"], dtype=job["dtype"]),
            AutoTokenizer.from_pretrained(job["base"]),
        )
        items: Any = [
            {"input_ids": torch.tensor(row), "attention_mask": torch.ones(len(row)).long()} for row in job["rows"]
        ]
        dataset = torch.utils.data.DataLoader(items)
        with nullcontext() if has_gpu() else compat.awq_without_a_gpu():
            oneshot(
                model=model,
                processor=tokenizer,
                dataset=dataset,
                recipe=recipes[job["recipe"]](),
                output_dir=job["out"],
            )

    return run


def gptaq(job: Job) -> Callable[[], None]:
    from gptqmodel import GPTQModel, QuantizeConfig
    from gptqmodel.quantization import GPTAQConfig

    def run() -> None:
        config = QuantizeConfig(
            bits=4, group_size=job["group_size"], gptaq=GPTAQConfig(), device="cpu", offload_to_disk=False
        )
        model = GPTQModel.load(job["base"], config, dtype=torch.float32)
        model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in job["rows"]])
        model.save(f"{job['out']}-packed")

    return run


def unpack_gptaq(job: Job) -> None:
    """Stock transformers cannot read GPTQModel's format alone, so its checkpoint is judged as GPTQModel unpacks it."""
    from gptqmodel import BACKEND, GPTQModel

    packed = GPTQModel.load(f"{job['out']}-packed", backend=BACKEND.TORCH, device="cpu").model
    plain = AutoModelForCausalLM.from_pretrained(job["base"], dtype=torch.float32)
    for name, layer in packed.named_modules():
        if hasattr(layer, "dequantize_weight"):
            plain.get_submodule(name).weight.data = layer.dequantize_weight().T.float().contiguous()
    plain.save_pretrained(job["out"])


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_bytes())
    work = {"ours": ours, "stock": stock, "gptaq": gptaq}[given["runner"]](given)
    started = time.monotonic()
    work()
    Path(sys.argv[1]).with_suffix(".seconds").write_text(str(time.monotonic() - started), encoding="utf-8")
    if given["runner"] == "gptaq":
        unpack_gptaq(given)
