"""Models' results on lm-eval tasks: from the cache, or else from the engine that suits the task and this machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lm_eval.models.utils import resolve_max_length

from shrinklab.errors import LabError
from shrinklab.evaluation import scorer, tasks, with_vllm
from shrinklab.evaluation.cached_model import CachedModel
from shrinklab.models import loading
from shrinklab.records.evaluation import TaskResult
from shrinklab.runtime import kit
from shrinklab.runtime.device import has_gpu
from shrinklab.runtime.progress import say
from shrinklab.serving import vllm_options, vllm_program, vllm_server

VLLM, TRANSFORMERS = "vllm", "transformers"
Results = dict[str, TaskResult]  # by the task's name


@dataclass(frozen=True)
class FromVllm:
    """What vLLM scored: the same tasks for every model, or none."""

    by_model: dict[str, Results] = field(default_factory=dict)  # by the model's label
    fallback: str = ""  # why it scored none, where it would have been faster

    def engine(self, task: tasks.Task) -> str:
        return VLLM if any(task.name in scored for scored in self.by_model.values()) else TRANSFORMERS


def from_vllm(models: Sequence[CachedModel], wanted: list[tasks.Task]) -> FromVllm:
    """Score the generated-answer tasks with vLLM, one model at a time. If it fails on one, no model's results count."""
    generated = [task for task in wanted if task.generates]
    if not generated:
        return FromVllm()
    if reason := vllm_program.why_absent():
        return _fall_back(f"{reason}.") if has_gpu() else FromVllm()
    try:
        return FromVllm({model.label: _served(model, generated) for model in models})
    except LabError as error:
        return _fall_back(str(error))


def results(model: CachedModel, wanted: list[tasks.Task], scored: FromVllm | None = None) -> Results:
    """Return the model's result on each task. Those that vLLM has not scored go through transformers."""
    ready = scored.by_model.get(model.label, {}) if scored else {}
    return {
        task.name: ready.get(task.name)
        or _cached(model, task, TRANSFORMERS, lambda: scorer.SharedPrefixLM(model.model, model.tokenizer))
        for task in wanted
    }


def _fall_back(reason: str) -> FromVllm:
    note = f"transformers generates both models' answers, which is slower, since vLLM cannot: {reason}"
    say(note)
    return FromVllm(fallback=note)


def _served(model: CachedModel, generated: list[tasks.Task]) -> Results:
    model.unload()
    config = loading.load_config(model.folder)
    length = vllm_options.context_within(config.to_dict(), resolve_max_length(config, model.tokenizer))
    start = partial(vllm_server.start, model.folder, f"{model.label.lower()}-{model.folder.name}", 0, model.workspace)
    engine = f"{VLLM} {vllm_program.identity()}"
    with with_vllm.ServedLM(start, model.tokenizer, length) as lm:
        return {task.name: _cached(model, task, engine, lambda: lm) for task in generated}


def _cached(model: CachedModel, task: tasks.Task, engine: str, make_lm: Callable[[], Any]) -> TaskResult:
    path = model.cache_path("json", task.digest, engine, kit.versions("lm-eval"))
    return TaskResult(**model.cached_json(task.name, path, lambda: tasks.score(make_lm(), task).model_dump()))
