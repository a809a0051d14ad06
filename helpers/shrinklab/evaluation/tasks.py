"""lm-eval tasks: finding them and their data, and keeping each question's result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shrinklab import compat
from shrinklab.config.job import BUNDLED_TASK, EvaluationConfig
from shrinklab.data import overlap, texts
from shrinklab.data.tokens import CalibrationText
from shrinklab.errors import LabError, first_line, nearest
from shrinklab.evaluation import prompts
from shrinklab.records import JsonObject
from shrinklab.records.evaluation import TaskResult
from shrinklab.runtime import digests
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.kit import BUNDLED

QUIZ = {
    "task": BUNDLED_TASK,
    "output_type": "multiple_choice",
    "test_split": "test",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}


@dataclass(frozen=True)
class TaskSpec:
    """A task's name, how it is to be asked, and the local folder that may hold its data."""

    name: str
    limit: int
    num_fewshot: int | None = None
    data_dir: str = ""


@dataclass(frozen=True)
class Task:
    """A task with its data loaded. `members` is lm-eval's object for it, or one for each task of a group."""

    spec: TaskSpec
    members: dict[str, Any]
    digest: str  # of its data, limit and few-shot count

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def available(self) -> int:
        """How many questions it has, whatever the limit."""
        return sum(len(member.task_docs) for member in self.members.values())

    @property
    def generates(self) -> bool:
        """Whether the model writes every answer, and is never asked how likely a given one is."""
        return all(member.config.output_type == "generate_until" for member in self.members.values())


def specs(config: EvaluationConfig, data_dir: str) -> list[TaskSpec]:
    return [TaskSpec(name, config.eval_limit, config.num_fewshot, data_dir) for name in config.tasks]


def load(spec: TaskSpec, calibration: CalibrationText | None = None) -> Task:
    """Load a task and its data, from `data_dir` if it has a folder for the task, and otherwise from the Hub.

    Refuses a task whose questions are in the calibration text.
    """
    name, manager = spec.name, _manager(spec.name)
    definition: Any = name
    if name == BUNDLED_TASK:
        definition = {**QUIZ, "custom_dataset": lambda **_: _dataset({"test": [BUNDLED / "quiz.jsonl"]}, name)}
    elif name not in manager.all_tasks:
        raise LabError(
            f"lm-eval has no task '{name}'. Did you mean '{nearest(name, [*manager.all_tasks, BUNDLED_TASK])}'?"
        )
    elif folder := texts.find_folder(spec.data_dir, name):
        definition = _on_disk(spec, folder, manager)
    try:
        loaded = manager.load([definition])["tasks"]
    except LabError:
        raise
    except Exception as error:
        raise LabError(
            f"Cannot load the data of the task {name} ({first_line(error)}). "
            f"Without the Hub, put its files in <data_dir>/{name}/, named for their splits: test.jsonl, train.jsonl."
        ) from error
    if unsafe := [member for member, task in loaded.items() if task.config.unsafe_code]:
        raise LabError(f"{unsafe[0]} runs code that the model writes, which the kit never does. Choose another task.")
    content = {key: list(map(compat.dataset_fingerprint, task.dataset.values())) for key, task in loaded.items()}
    shots = {key: prompts.prepare(task, spec.num_fewshot, spec.limit) for key, task in loaded.items()}
    if calibration:
        _require_unseen(name, [text for task in loaded.values() for text in prompts.questions(task)], calibration)
    return Task(
        spec, loaded, fingerprint(name, content, spec.limit, shots if any(shots.values()) else spec.num_fewshot)
    )


def _require_unseen(name: str, questions: list[str], calibration: CalibrationText) -> None:
    """Refuse a task if the calibration text has most of its questions. A few common ones are in any large text."""
    count = len(questions) - overlap.compare([{"text": text} for text in questions], calibration.rows).count("new")
    if count > len(questions) / 2:
        raise LabError(
            f"{name} is not held out: {count} of its {len(questions)} questions are in the calibration text, "
            f"{calibration.config.calibration_data}. Choose other eval_tasks, or calibrate on its train split."
        )


def require_fit(wanted: list[Task], tokenizer: Any, model_config: Any) -> None:
    """Refuse any task that is longer than the model's context."""
    from lm_eval.models.utils import resolve_max_length

    for task in wanted:
        for member in task.members.values():
            prompts.require_fit(member, tokenizer, resolve_max_length(model_config, tokenizer))


def _manager(name: str) -> Any:
    """Return a task index that holds this name. Indexing all tasks takes seconds, so its own folder is tried first."""
    import lm_eval.tasks

    files = Path(lm_eval.tasks.__file__).parent.glob("*/*.yaml")
    folders = sorted({path.parent for path in files if name in (path.stem, path.parent.name)})
    near = lm_eval.tasks.TaskManager(include_path=folders, include_defaults=False)
    return near if name == BUNDLED_TASK or name in near.all_subtasks else lm_eval.tasks.TaskManager()


def _on_disk(spec: TaskSpec, folder: Path, manager: Any) -> JsonObject:
    """Return lm-eval's own definition of the task, with its data set replaced by the files in a folder."""
    name = spec.name
    if name not in manager.all_subtasks:
        raise LabError(f"{name} is a group of tasks. With data_dir, name its members, each with a folder of its own.")
    config = compat.read_task_file(manager.task_index[name].yaml_path)
    roles = {
        role: config[role]
        for role in ("test_split", "validation_split", "training_split", "fewshot_split")
        if config.get(role)
    }
    files = {split: found for split in roles.values() if (found := texts.data_files(folder, split))}
    needed = [roles.get("test_split") or roles["validation_split"]]
    if config.get("num_fewshot") if spec.num_fewshot is None else spec.num_fewshot:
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
        content = fingerprint([digests.sha256(path) for path in paths])
        splits[split] = datasets.Dataset(table.data, fingerprint=content)
    return datasets.DatasetDict(splits)


def _arc_row(row: JsonObject) -> JsonObject:
    """Convert a row with a list of choices and an answer's index to the Hub's lettered form, which lm-eval expects."""
    if not isinstance(row["choices"], list):
        return row
    labels = list("ABCDEFGH"[: len(row["choices"])])
    return {**row, "choices": {"text": row["choices"], "label": labels}, "answerKey": labels[row["answer"]]}


def score(lm: Any, loaded: Task) -> TaskResult:
    """Run lm-eval, and keep each question's value for metrics that are means. A group's questions are pooled."""
    import lm_eval.evaluator
    import lm_eval.tasks

    with compat.lm_eval_without_machine_report():
        output = lm_eval.evaluator.simple_evaluate(
            model=lm,
            tasks=list(loaded.members.values()),
            task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
            fewshot_random_seed=prompts.SEED,
            limit=loaded.spec.limit,
            bootstrap_iters=0,
        )
    metrics: JsonObject = {}
    for member, samples in output["samples"].items():
        task = loaded.members[member]
        for sample in samples:
            for metric in sample["metrics"]:
                label = metric if sample["filter"] == "none" else f"{metric}, {sample['filter']}"
                better = task.higher_is_better().get(metric, True)
                entry = metrics.setdefault(label, {"higher_is_better": better, "by_task": {}, "by_question": {}})
                entry["by_task"][member] = float(output["results"][member][f"{metric},{sample['filter']}"])
                if getattr(task.aggregation().get(metric), "__name__", "") == "mean":
                    entry["by_question"][f"{member}/{sample['doc_id']}"] = float(sample[metric])
    return TaskResult(num_fewshot=max(output["n-shot"].values()), metrics=metrics)
