"""lm-eval tasks: finding them and their data, and keeping each question's result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from shrinklab.core import checkpoint, texts
from shrinklab.core.errors import LabError, first_line, nearest
from shrinklab.core.kit import BUNDLED
from shrinklab.core.settings import BUNDLED_TASK, Settings
from shrinklab.core.workspace import Record, fingerprint

QUIZ = {
    "task": BUNDLED_TASK,
    "output_type": "multiple_choice",
    "test_split": "test",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}


@dataclass
class Loaded:
    """A task, or the members of a group, with a fingerprint of their prompts and data."""

    tasks: dict[str, Any]
    identity: str


def load(name: str, settings: Settings) -> Loaded:
    manager = _manager(name)
    spec: Any = name
    if name == BUNDLED_TASK:
        spec = {**QUIZ, "custom_dataset": lambda **_: _dataset({"test": [BUNDLED / "quiz.jsonl"]}, name)}
    elif name not in manager.all_tasks:
        raise LabError(
            f"lm-eval has no task '{name}'. Did you mean '{nearest(name, [*manager.all_tasks, BUNDLED_TASK])}'?"
        )
    elif folder := texts.find_folder(settings.data_dir, name):
        spec = _on_disk(name, folder, manager, settings)
    try:
        loaded = manager.load([spec])["tasks"]
    except LabError:
        raise
    except Exception as error:
        raise LabError(
            f"Cannot load the data of the task {name} ({first_line(error)}). "
            f"Without the Hub, put its files in <data_dir>/{name}/, named for their splits: test.jsonl, train.jsonl."
        ) from error
    if unsafe := [member for member, task in loaded.items() if task.config.unsafe_code]:
        raise LabError(f"{unsafe[0]} runs code that the model writes, which the kit never does. Choose another task.")
    content = {key: [docs._fingerprint for docs in task.dataset.values()] for key, task in loaded.items()}
    return Loaded(loaded, fingerprint(name, content, settings.eval_limit, settings.num_fewshot))


def _manager(name: str) -> Any:
    """Indexing all of lm-eval's tasks takes seconds, so look first in the folder of a file with this name."""
    import lm_eval.tasks

    folders = [path.parent for path in Path(lm_eval.tasks.__file__).parent.glob("*/*.yaml") if path.stem == name]
    near = lm_eval.tasks.TaskManager(include_path=folders, include_defaults=False)
    return near if name == BUNDLED_TASK or name in near.all_subtasks else lm_eval.tasks.TaskManager()


def _on_disk(name: str, folder: Path, manager: Any, settings: Settings) -> Record:
    from lm_eval.tasks._yaml_loader import load_yaml

    if name not in manager.all_subtasks:
        raise LabError(f"{name} is a group of tasks. With data_dir, name its members, each with a folder of its own.")
    config = load_yaml(manager.task_index[name].yaml_path, recursive=True)
    roles = {
        role: config[role]
        for role in ("test_split", "validation_split", "training_split", "fewshot_split")
        if config.get(role)
    }
    files = {split: found for split in roles.values() if (found := texts.data_files(folder, split))}
    needed = [roles.get("test_split") or roles["validation_split"]]
    if config.get("num_fewshot") if settings.num_fewshot is None else settings.num_fewshot:
        needed.append(roles.get("fewshot_split") or roles.get("training_split") or needed[0])
    for split in needed:
        if split not in files:
            raise LabError(f"{name} needs the split '{split}' at these settings. Add {folder / split}.jsonl.")
    absent = {role: None for role, split in roles.items() if split not in files}
    return {**config, **absent, "custom_dataset": lambda **_: _dataset(files, name)}


def _dataset(files: dict[str, list[Path]], name: str) -> Any:
    import datasets

    splits = {}
    for split, paths in files.items():
        rows = [row for path in paths for row in texts.read_table(path, ("question", "text"))]
        table = datasets.Dataset.from_list([_arc_row(row) for row in rows] if name.startswith("arc_") else rows)
        table._fingerprint = fingerprint([checkpoint.sha256(path) for path in paths])
        splits[split] = table
    return datasets.DatasetDict(splits)


def _arc_row(row: Record) -> Record:
    """ARC often comes with a list of choices and the right one's index. lm-eval expects the Hub's lettered form."""
    if not isinstance(row["choices"], list):
        return row
    labels = list("ABCDEFGH"[: len(row["choices"])])
    return {**row, "choices": {"text": row["choices"], "label": labels}, "answerKey": labels[row["answer"]]}


def score(lm: Any, loaded: Loaded, settings: Settings) -> Record:
    """For each metric, lm-eval's own figure and, if that is a mean, each question's value. A group's are pooled."""
    import lm_eval.evaluator
    import lm_eval.tasks

    # Left alone, it runs git and pip to describe the machine, which takes seconds and prints git's errors.
    with patch.multiple(lm_eval.evaluator, get_git_commit_hash=str, add_env_info=id):
        output = lm_eval.evaluator.simple_evaluate(
            model=lm,
            tasks=list(loaded.tasks.values()),
            task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
            num_fewshot=settings.num_fewshot,
            limit=settings.eval_limit,
            bootstrap_iters=0,
        )
    metrics: Record = {}
    for member, samples in output["samples"].items():
        task = loaded.tasks[member]
        for sample in samples:
            for metric in sample["metrics"]:
                label = metric if sample["filter"] == "none" else f"{metric}, {sample['filter']}"
                better = task.higher_is_better().get(metric, True)
                entry = metrics.setdefault(label, {"higher_is_better": better, "by_task": {}, "by_question": {}})
                entry["by_task"][member] = float(output["results"][member][f"{metric},{sample['filter']}"])
                if getattr(task.aggregation().get(metric), "__name__", "") == "mean":
                    entry["by_question"][f"{member}/{sample['doc_id']}"] = float(sample[metric])
    return {"num_fewshot": max(output["n-shot"].values()), "metrics": metrics}
