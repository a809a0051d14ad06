"""Scoring tasks with vLLM, where it is installed."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from shrinklab.evaluation import tasks
from shrinklab.records import JsonObject
from shrinklab.records.evaluation import TaskResult


def engine() -> str:
    return "vllm" if find_spec("vllm") else "transformers"


def score_with_vllm(folder: Path, tokenizer: Path, specs: list[tasks.TaskSpec]) -> dict[str, TaskResult]:
    """Score a model with vLLM in a child process, since vLLM frees its GPU memory only when its process ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_in_vllm, vllm_arguments(folder, tokenizer), specs).result()


def vllm_arguments(folder: Path, tokenizer: Path) -> JsonObject:
    return {
        "pretrained": str(folder),
        "tokenizer": str(tokenizer),
        "max_model_len": 4096,
        "gpu_memory_utilization": 0.7,
    }


def _in_vllm(arguments: JsonObject, specs: list[tasks.TaskSpec]) -> dict[str, TaskResult]:
    from lm_eval.models.vllm_causallms import VLLM

    lm = VLLM(**arguments)
    return {spec.name: tasks.score(lm, tasks.load(spec)) for spec in specs}
