"""Load checkpoints with transformers alone, and print each one's loading report and KL from its base, as JSON.

python stock_loading.py BASE CHECKPOINT [BASE CHECKPOINT...]
"""

import json
import sys

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping


def teach_granite_experts():
    """transformers has no conversion that stacks Granite's experts. Qwen's, with Granite's names, is one."""
    names = [
        each.copy(
            *([name.removeprefix("mlp") for name in side] for side in (each.source_patterns, each.target_patterns)),
            operations=each.operations,
        )
        for each in get_checkpoint_conversion_mapping("qwen3_moe")
    ]
    for model_type in ("granitemoe", "granitemoehybrid"):
        conversions = get_checkpoint_conversion_mapping(model_type) + names
        register_checkpoint_conversion_mapping(model_type, conversions, overwrite=True)


@torch.no_grad()
def compare(base, checkpoint):
    architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(checkpoint).architectures[0])
    model, report = architecture.from_pretrained(checkpoint, output_loading_info=True)
    ids = torch.arange(5, 405).view(8, 50)
    q, p = (each(ids).logits.float().log_softmax(-1) for each in (model, architecture.from_pretrained(base)))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="sum").item() / ids.numel()
    return {"problems": sorted(str(name) for names in report.values() for name in names), "kl": kl}


if __name__ == "__main__":
    pairs = list(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    results = [compare(*pair) for pair in pairs]
    teach_granite_experts()
    for pair, result in zip(pairs, results, strict=True):
        result["taught"] = compare(*pair) if result["problems"] else None
    print(json.dumps(results))
