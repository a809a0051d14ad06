"""One contender's run, in a process of its own: python -m benchmarks.contenders JOB.json

The clock covers loading to saving, and no imports. The peers are written as their own examples write them.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Job = dict[str, Any]


def stage(job: Job) -> Callable[[], object]:
    import shrinklab

    for slow_to_import in ("quantization.saving", "quantization.recipes", "evaluation.task_results"):
        import_module(f"shrinklab.{slow_to_import}")
    return partial(getattr(shrinklab, job["stage"]), **job["settings"])


def ours(job: Job) -> Callable[[], object]:
    quantize: Any = stage(job | {"stage": "quantize"})
    return lambda: quantize().path.rename(job["out"])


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
        "plain-gptq": lambda: [GPTQModifier(**target, dampening_frac=0.1)],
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


def main(file: Path) -> None:
    job = json.loads(file.read_bytes())
    work = {"ours": ours, "stage": stage, "stock": stock, "gptaq": gptaq}[job["runner"]](job)
    if allowed := job.get("gpu_bytes"):
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / torch.cuda.get_device_properties(0).total_memory))
    started = time.monotonic()
    work()
    result = {"seconds": time.monotonic() - started}
    if allowed:
        result["gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
    file.with_suffix(".result").write_text(json.dumps(result), encoding="utf-8")
    if job["runner"] == "gptaq":
        unpack_gptaq(job)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
