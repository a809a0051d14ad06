"""A model's results on lm-eval tasks: from the cache, or else from the engine that suits this machine."""

from pathlib import Path
from typing import Any

from shrinklab.evaluation import scorer, tasks, with_vllm
from shrinklab.evaluation.cached_model import CachedModel
from shrinklab.records.evaluation import TaskResult
from shrinklab.runtime import kit


def results(model: CachedModel, wanted: list[tasks.Task]) -> dict[str, TaskResult]:
    """Score the model on each task, and return the results by the task's name."""
    engine = with_vllm.engine()
    paths = {task.name: model.cache_path("json", task.digest, engine, kit.versions("lm-eval")) for task in wanted}
    missing = [task.spec for task in wanted if not paths[task.name].exists()]
    from_vllm: dict[str, TaskResult] = {}
    if missing and engine == "vllm":
        model.unload()
        with model.workspace.step(f"{model.label}, vLLM"):
            from_vllm = with_vllm.score_with_vllm(model.folder, Path(model.tokenizer.name_or_path), missing)

    def result(task: tasks.Task) -> TaskResult:
        def score() -> Any:
            scored = from_vllm.get(task.name) or tasks.score(scorer.SharedPrefixLM(model.model, model.tokenizer), task)
            return scored.model_dump()

        return TaskResult(**model.cached_json(task.name, paths[task.name], score))

    return {task.name: result(task) for task in wanted}
