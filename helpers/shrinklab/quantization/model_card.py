"""The README.md of a checkpoint."""

import yaml

from shrinklab.records import JsonObject
from shrinklab.records.model import Origin


def model_card(origin: Origin, serving: str) -> str:
    """Return the card's text. `serving` says which GPUs and releases of vLLM serve the checkpoint."""
    plan, base = origin.plan, origin.base
    header: JsonObject = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header["tags"] = ["compressed-tensors"]
    if base.revision and not base.model_id.startswith("s3://"):
        header |= {"base_model": base.model_id, "base_model_relation": "quantized"}
    facts = origin.model_dump(include={"base", "plan", "calibration"}) | {"written_by": origin.versions}
    indented = "".join(f"    {line}\n" for line in yaml.safe_dump(facts, sort_keys=False).splitlines())
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {plan.variant} checkpoint, by {plan.method}\n\n"
        f"Made with shrinklab and llmcompressor. The base model's licence applies.\n\n{indented}\n"
        "## Runtimes\n\n"
        f"This is a compressed-tensors folder, with configs spelled for transformers 4 as well as 5. {serving}\n"
    )
