"""Write a quantized model as a compressed-tensors folder, and check that it is what was asked for."""

import shutil
from pathlib import Path
from typing import Any

import torch
import yaml
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.offload import remove_dispatch

from shrinklab.core import checkpoint, models
from shrinklab.core.errors import LabError
from shrinklab.core.workspace import Record, read_json
from shrinklab.quantization.plan import Plan
from shrinklab.quantization.recipes import OBSERVERS
from shrinklab.storage.folders import MANIFEST

METHOD_MODIFIERS = {
    "matched": "MatchedModifier",
    "gptq": "GPTQModifier",
    "awq": "AWQModifier",
    "rtn": "QuantizationModifier",
}


class _EnumsAsText(yaml.SafeLoader):
    """llmcompressor writes some enums as Python calls, which no safe loader reads, its own included."""


_EnumsAsText.add_multi_constructor("tag:yaml.org,2002:python/object/apply:", lambda _, __, node: node.value[0].value)


def save(model: Any, base: Record, folder: Path) -> None:
    """Round to codes first, at the precision that they were chosen in, and only then narrow what is left."""
    remove_dispatch(model, onload_tensors=True)
    ModelCompressor.from_pretrained_model(model).compress_model(model, skip_compressed=True)
    model.config.dtype = models.DTYPES[base["dtype"]]
    for parameter in model.parameters():
        if parameter.dtype == torch.float32:
            parameter.data = parameter.data.to(model.config.dtype)
    model.save_pretrained(folder, save_compressed=True, max_shard_size="4GB")
    recipe = folder / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(yaml.load(recipe.read_bytes(), _EnumsAsText), sort_keys=False), encoding="utf-8")
    for code in folder.glob("*.py"):
        code.unlink()
    # The source's own tokenizer files, unlike rewritten ones, load in whichever transformers the server has.
    source = Path(base["path"])
    for path in checkpoint.companion_files(source):
        if path.name != "config.json" and not path.name.endswith((".index.json", MANIFEST)):
            (folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / path.relative_to(source))
    if (source / "chat_template.json").exists() and not (source / "chat_template.jinja").exists():
        (folder / "chat_template.jinja").write_text(models.load_tokenizer(source).chat_template, encoding="utf-8")
    for path in folder.glob("*.safetensors"):  # written for their owner alone, but a server runs as another user
        shutil.copymode(folder / "config.json", path)


def verify(folder: Path, base: Record, plan: Plan, tokenizer: Any) -> Record:
    """Read every setting back from the files, and compare their size with the prediction."""
    config, source = read_json(folder / "config.json"), Path(base["path"])
    (group,) = config["quantization_config"]["config_groups"].values()
    (stage,) = yaml.safe_load((folder / "recipe.yaml").read_bytes()).values()
    (modifiers,) = stage.values()
    arguments = {name: value for modifier in modifiers.values() for name, value in modifier.items()}
    found = {
        "quantization_type": f"{'int' if group['weights']['type'] == 'int' else 'fp'}{group['weights']['num_bits']}",
        "method": next(method for method, name in METHOD_MODIFIERS.items() if name in modifiers),
        "group_size": group["weights"]["group_size"],
        "observer": {theirs: ours for ours, theirs in OBSERVERS.items()}.get(group["weights"]["observer"]),
        **{name: arguments.get(name) for name in ("effort", "dampening_frac", "smoothing_strength")},
    }
    for name, value in found.items():
        if (value or None) != (getattr(plan, name) or None):
            raise LabError(
                f"The recipe gave {name} = {value}, but the settings say {getattr(plan, name)}. "
                "Nothing was saved. Change the setting rather than the recipe, and run again from the top."
            )
    if bool(group["input_activations"]) != (plan.quantization_type != "int4"):
        raise LabError(f"The recipe's activations do not match {plan.quantization_type}. Use the job's scheme.")
    predicted = checkpoint.predicted_bytes(checkpoint.loaded_tensors(source), plan.quantization_type, plan.group_size)
    size = sum(tensor.bytes for tensor in checkpoint.tensors(folder))
    if abs(size - predicted) > 0.01 * predicted:
        raise LabError(
            f"The weights take {size:,} bytes, not the predicted {predicted:,}. Nothing was saved. "
            "Check that the recipe covers every block, and leaves the embeddings and lm_head alone."
        )
    models.require_same_tokenizer(folder, tokenizer)
    return {"bytes": size, "predicted_bytes": predicted, "base_bytes": base["bytes"]}


def model_card(provenance: Record) -> str:
    plan, base = provenance["plan"], provenance["base"]
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["compressed-tensors"]}
    if base["revision"] and not base["model_id"].startswith("s3://"):
        header |= {"base_model": base["model_id"], "base_model_relation": "quantized"}
    facts = {"base": base, "plan": plan, "calibration": provenance["calibration"], "written_by": provenance["versions"]}
    indented = "".join(f"    {line}\n" for line in yaml.safe_dump(facts, sort_keys=False).splitlines())
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {plan['quantization_type']} checkpoint, by {plan['method']}\n\n"
        f"Made with shrinklab and llmcompressor. The base model's licence applies.\n\n{indented}\n"
        "## Runtimes\n\n"
        "`AutoModelForCausalLM.from_pretrained` loads this folder when compressed-tensors is installed, and "
        "`vllm serve` reads the same format. A vLLM that is much older than the compressed-tensors version above may "
        "refuse keys in `config.json`: use a newer runtime image.\n"
    )
