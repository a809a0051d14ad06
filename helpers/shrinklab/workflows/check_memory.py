"""The check that the main job fits the machine's memory, and the GPU's."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from shrinklab.config.job import BUNDLED_TASK, CalibrationConfig, EvaluationConfig
from shrinklab.config.recipe import RecipeConfig
from shrinklab.config.schemes import SCHEMES
from shrinklab.models import families
from shrinklab.models.footprint import BATCH_SIZE, USABLE, Shape
from shrinklab.models.model_folder import text_config
from shrinklab.records import JsonObject
from shrinklab.runtime import device
from shrinklab.workflows.preflight import GB, ModelSize, enough

EXAMPLE_TOKENS = 256  # a long question with its worked answer, as in GSM8K
USUAL_FEWSHOT = 5


@dataclass(frozen=True)
class Workload:
    recipe: RecipeConfig
    calibration: CalibrationConfig
    evaluation: EvaluationConfig


@dataclass(frozen=True)
class Need:
    """A stage's bytes on the GPU: at full speed, and with the smallest batches and its streams on the host."""

    peak: float
    least: float
    streams: float = 0


def _runs_matched(recipe: RecipeConfig, config: JsonObject) -> bool:
    asked = recipe.method == "matched" and not recipe.recipe
    return (
        asked
        and "matched" in SCHEMES[recipe.quantization_type].methods
        and config.get("model_type") in families.FAMILIES
    )


def quantizing(config: JsonObject, work: Workload, has_bfloat16: bool) -> Need:
    """Estimate the quantize stage, for calibration rows that all have the greatest length."""
    shape, itemsize, recipe = Shape.of(config), 2 if has_bfloat16 else 4, work.recipe
    length = min(work.calibration.max_seq_length, text_config(config).get("max_position_embeddings") or 2048)
    whole, fitting = shape.parameters * itemsize, shape.block_fitting_bytes(length, itemsize)
    if not _runs_matched(recipe, config):
        fitting += shape.expert_hessian_bytes() if recipe.method != "rtn" else 0
        return Need(max(whole, fitting), max(whole, fitting))  # llmcompressor keeps its activations on the host
    scheme = SCHEMES[recipe.quantization_type]
    count = 1 if scheme.smoothed and recipe.effort == "normal" else 2
    streams = shape.stream_bytes(work.calibration.num_calibration_samples * length, count, itemsize)
    sampling = shape.inference_bytes(*((96, 128) if recipe.effort == "high" else (32, 48)), itemsize, at_once=False)
    return Need(max(sampling, streams + fitting), max(sampling, fitting), streams)


def evaluating(config: JsonObject, work: Workload) -> Need:
    """Estimate the evaluate stage through transformers. Any task but the bundled quiz is taken to generate answers."""
    shape, evaluation = Shape.of(config), work.evaluation
    shots = USUAL_FEWSHOT if evaluation.num_fewshot is None else evaluation.num_fewshot
    prompt = (shots + 1) * EXAMPLE_TOKENS if set(evaluation.tasks) - {BUNDLED_TASK} else EXAMPLE_TOKENS
    least = max(shape.closeness_bytes(), shape.inference_bytes(1, prompt, 2))
    return Need(max(least, shape.inference_bytes(BATCH_SIZE, prompt, 2)), least)


def check_memory(model: ModelSize, work: Workload, read_config: Callable[[], JsonObject]) -> str:
    """Compare the job's needs with the memory that there is. `read_config` returns the model's config.json."""
    if not device.has_gpu():
        return _check_host(3 * model.bytes)
    free, has_bfloat16 = device.gpu().free_bytes, device.gpu_has_bfloat16()
    config: JsonObject = {}
    needs = [Need(1.5 * model.bytes + GB, 1.5 * model.bytes + GB)]
    if model.bytes:  # otherwise the model was not found, which another check reports
        config = read_config()
        with contextlib.suppress(KeyError):  # an architecture that names its sizes differently
            needs = [quantizing(config, work, has_bfloat16), evaluating(config, work)]
    peak, least = max(need.peak for need in needs), max(need.least for need in needs)
    spilled = sum(need.streams for need in needs if need.peak > USABLE * free)
    in_float32 = not _runs_matched(work.recipe, config) and not has_bfloat16
    host = _check_host((2.5 if in_float32 else 1.5) * model.bytes + spilled)
    remedy = "Stop other kernels and servers, or choose a smaller model."
    line = f"{host}; {enough(free, peak if peak <= free else least, 'free on the GPU', remedy)}"
    return line if peak <= free else f"{line} in smaller batches, or {peak / GB:.1f} GB at full speed"


def _check_host(job_bytes: float) -> str:
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # a container's own limit, if it has one
            limits.append(int(Path(path).read_bytes()))
    return enough(min(limits), job_bytes + 1.5 * GB, "of memory", "Choose a larger workbench, or a smaller model.")
