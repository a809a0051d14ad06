"""Writing a quantized model as a compressed-tensors folder, and checking it against what was asked for."""

import shutil
from pathlib import Path
from typing import Any

import torch
import yaml
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.offload import remove_dispatch

from shrinklab import compat
from shrinklab.config.recipe import RecipeConfig
from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.models import loading, model_folder
from shrinklab.quantization import older_readers
from shrinklab.records import JsonObject
from shrinklab.records.model import Origin, Plan, SourceModel
from shrinklab.storage.folders import MANIFEST


def save(model: Any, base: SourceModel, folder: Path) -> None:
    """Write the weights, the recipe and the base model's tokenizer files.

    Weights are rounded to codes first, at the precision that they were chosen in. Only then is the rest converted to
    the base model's dtype.
    """
    remove_dispatch(model, onload_tensors=True)
    ModelCompressor.from_pretrained_model(model).compress_model(model, skip_compressed=True)
    model.config.dtype = loading.DTYPES[base.dtype]
    for parameter in model.parameters():
        if parameter.dtype == torch.float32:
            parameter.data = parameter.data.to(model.config.dtype)
    model.save_pretrained(folder, save_compressed=True, max_shard_size="4GB")
    recipe = folder / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(compat.read_saved_recipe(recipe), sort_keys=False), encoding="utf-8")
    for code in folder.glob("*.py"):
        code.unlink()
    # The source's own tokenizer files, unlike rewritten ones, load in whichever transformers the server has.
    source = base.path
    for path in model_folder.companion_files(source):
        if path.name != "config.json" and not path.name.endswith((".index.json", MANIFEST)):
            (folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / path.relative_to(source))
    if (source / "chat_template.json").exists() and not (source / "chat_template.jinja").exists():
        (folder / "chat_template.jinja").write_text(loading.load_tokenizer(source).chat_template, encoding="utf-8")
    for path in folder.glob("*.safetensors"):  # written for their owner alone, but a server runs as another user
        shutil.copymode(folder / "config.json", path)
    older_readers.rewrite_model_config(folder, model.config)
    older_readers.rewrite_tokenizer_config(folder)


def plan_that_ran(described: Plan, planned: Plan, recipe: RecipeConfig) -> Plan:
    """Return the plan, corrected by what the saved files say.

    A recipe that was written by hand may depart from any default. It may not contradict a setting that the user gave,
    nor the quantization type, on which the model's name and limits depend.
    """
    names = RecipeConfig.model_fields.keys() - {"kv_cache", "ignore", "recipe"}
    changes = {
        n: getattr(described, n) for n in names if (getattr(described, n) or None) != (getattr(planned, n) or None)
    }
    for name, value in changes.items():
        if name == "quantization_type" or name in recipe.model_fields_set:
            raise LabError(
                f"The recipe gave {name} = {value}, but the settings say {getattr(planned, name)}. "
                "Nothing was saved. Make the two agree, and run again from the top."
            )
    return planned.replace(**changes, note="") if "method" in changes else planned.replace(**changes)


def require_predicted_size(folder: Path, base: SourceModel, plan: Plan, ignore: list[str]) -> int:
    """Return the predicted size of the weights, and refuse a checkpoint that is more than 1% from it."""
    weights, scheme = model_folder.loaded_tensors(base.path), SCHEMES[plan.quantization_type]
    predicted = model_folder.predicted_bytes(weights, scheme, plan.group_size, ignore)
    size = sum(tensor.bytes for tensor in model_folder.tensors(folder))
    if abs(size - predicted) > 0.01 * predicted:
        raise LabError(
            f"The weights take {size:,} bytes, not the predicted {predicted:,}. Nothing was saved. "
            "Check that the recipe covers every block, and leaves the embeddings and lm_head alone."
        )
    return predicted


def model_card(origin: Origin) -> str:
    plan, base = origin.plan, origin.base
    header: JsonObject = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header["tags"] = ["compressed-tensors"]
    if base.revision and not base.model_id.startswith("s3://"):
        header |= {"base_model": base.model_id, "base_model_relation": "quantized"}
    facts = origin.model_dump(include={"base", "plan", "calibration"}) | {"written_by": origin.versions}
    indented = "".join(f"    {line}\n" for line in yaml.safe_dump(facts, sort_keys=False).splitlines())
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {plan.quantization_type} checkpoint, by {plan.method}\n\n"
        f"Made with shrinklab and llmcompressor. The base model's licence applies.\n\n{indented}\n"
        "## Runtimes\n\n"
        "`AutoModelForCausalLM.from_pretrained` loads this folder when compressed-tensors is installed, and "
        "`vllm serve` reads the same format. The configs are spelled for transformers 4 as well as 5, and for "
        "compressed-tensors from 0.9.3, which vLLM 0.8.5 has.\n"
    )
