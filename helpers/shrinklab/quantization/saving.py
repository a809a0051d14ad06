"""Writing a quantized model as a compressed-tensors folder, and checking it against what ran."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import yaml
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.offload import remove_dispatch
from compressed_tensors.transform import TransformBase
from compressed_tensors.utils import patch_attr
from llmcompressor.recipe import Recipe
from transformers import GenerationConfig

from shrinklab.errors import LabError
from shrinklab.models import loading, model_folder, stored_names
from shrinklab.quantization import contents, extra_tensors, layer_formats, older_readers
from shrinklab.quantization.checkpoint import MODEL_CARD, PROVENANCE
from shrinklab.quantization.model_card import model_card
from shrinklab.quantization.reuse import WRITERS
from shrinklab.quantization.runs import Run
from shrinklab.records.model import Calibration, Origin, Provenance, SourceModel
from shrinklab.runtime import digests, kit
from shrinklab.storage.atomic import write_json, write_text
from shrinklab.storage.folders import MANIFEST


def save(model: Any, base: SourceModel, run: Run, calibration: Calibration | None, folder: Path) -> int:
    """Write a whole checkpoint into an empty folder, and check it. Returns the predicted size of its weights."""
    _write_weights(model, base, folder)
    extra_tensors.carry(loading.unread_tensors(model), base.path, folder)
    _write_recipe(run.modifiers, folder / "recipe.yaml")
    _copy_companions(base.path, folder)
    older_readers.complete_model_config(folder, model.config)
    older_readers.respell(folder)
    predicted = _require_predicted_size(model, base, run, folder)
    loading.require_same_tokenizer(folder, loading.load_tokenizer(base.path))
    described, found = contents.describe(folder)
    plan = run.plan.replace(quantization_type=described.quantization_type)
    versions = kit.versions(*WRITERS)
    origin = Origin(base=base.identity, plan=plan, contents=found, calibration=calibration, versions=versions)
    runtimes = run.serving if run.needs_a_server else f"{run.serving} {stored_names.how_to_load(folder)}"
    write_text(folder / MODEL_CARD, model_card(origin, runtimes))
    names = [path.relative_to(folder).as_posix() for path in digests.visible_files(folder)]
    write_json(folder / PROVENANCE, Provenance(**dict(origin), files=names).model_dump(mode="json"))
    return predicted


def _write_weights(model: Any, base: SourceModel, folder: Path) -> None:
    """Round the weights to codes, at the precision that they were chosen in, and store the rest in the base's dtype."""
    remove_dispatch(model, onload_tensors=True)
    _require_finite(model)  # an integer code would hide a NaN
    ModelCompressor.from_pretrained_model(model).compress_model(model, skip_compressed=True)
    model.config.dtype = loading.DTYPES[base.dtype]
    in_float32 = {tensor.name for tensor in model_folder.tensors(base.path) if tensor.dtype == "F32"}
    for name, parameter in model.named_parameters():
        exact = name in in_float32 or name.endswith("_global_scale") or _is_transform(model, name)
        if parameter.dtype == torch.float32 and not exact:
            parameter.data = parameter.data.to(model.config.dtype)
    if base.dtype == "F16":
        _require_finite(model)  # its range is the narrowest
    # transformers refuses to save some generation settings that it loads. The source's own file is copied afterwards.
    generation = GenerationConfig.from_model_config(model.config)
    plain = GenerationConfig(**{f"{t}_token_id": getattr(generation, f"{t}_token_id") for t in ("bos", "eos")})
    with patch_attr(model, "generation_config", plain), stored_names.as_servers_read(model, folder):
        model.save_pretrained(folder, save_compressed=True, max_shard_size="4GB")
    for code in folder.glob("*.py"):
        code.unlink()


def _is_transform(model: Any, parameter_name: str) -> bool:
    return isinstance(model.get_submodule(parameter_name.rpartition(".")[0]), TransformBase)


def _require_finite(model: Any) -> None:
    for name, tensor in model.named_parameters():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        extremes = torch.stack(torch.aminmax(tensor.float() if tensor.itemsize == 1 else tensor))
        if not extremes.isfinite().all():
            raise LabError(
                f"Quantizing left {name} with values that are not finite. Nothing was saved, and any earlier "
                "checkpoint stays. Use other calibration text, less smoothing or another method."
            )


def _write_recipe(modifiers: list[Any], path: Path) -> None:
    """Write the recipe that ran, alone and as plain YAML. Two modifiers of one class need groups of their own."""
    if len({type(modifier) for modifier in modifiers}) < len(modifiers):
        modifiers = [modifier.model_copy(update={"group": f"step{n}"}) for n, modifier in enumerate(modifiers, 1)]
    plain = json.loads(json.dumps(Recipe(modifiers=modifiers).to_dict(), default=str))  # with no enums or tuples
    write_text(path, yaml.safe_dump(plain, sort_keys=False))


def _copy_companions(source: Path, folder: Path) -> None:
    """Copy the source's own tokenizer files. Unlike rewritten ones, they load in any server's transformers."""
    for path in model_folder.companion_files(source):
        if path.name != "config.json" and not path.name.endswith((".index.json", MANIFEST)):
            (folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / path.relative_to(source))
    if (source / "chat_template.json").exists() and not (source / "chat_template.jinja").exists():
        (folder / "chat_template.jinja").write_text(loading.load_tokenizer(source).chat_template, encoding="utf-8")
    for path in folder.glob("*.safetensors"):  # written for their owner alone, but a server runs as another user
        shutil.copymode(folder / "config.json", path)


def _require_predicted_size(model: Any, base: SourceModel, run: Run, folder: Path) -> int:
    """Return the size that the source and the recipe predict, and refuse a checkpoint that is more than 1% from it."""
    itemsize, predicted = loading.DTYPES[base.dtype].itemsize, base.bytes
    for name, layer_format in run.formats.items():
        rows, columns = layer_formats.shape(model.get_submodule(name))
        predicted += layer_format.stored_bytes(rows, columns, itemsize) - rows * columns * itemsize
    was_tied = getattr(loading.load_config(base.path), "tie_word_embeddings", False)
    if was_tied and model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        predicted += model.get_output_embeddings().weight.nbytes
    predicted += sum(each.nbytes for name, each in model.named_parameters() if _is_transform(model, name))
    size = sum(tensor.bytes for tensor in model_folder.tensors(folder))
    if abs(size - predicted) > 0.01 * predicted:
        raise LabError(
            f"The weights take {size:,} bytes, not the predicted {predicted:,}, so tensors were lost or added. "
            "Nothing was saved. Check that nothing but the recipe has changed the model."
        )
    return predicted
