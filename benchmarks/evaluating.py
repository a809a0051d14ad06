"""Score one checkpoint with the kit and with the `lm_eval` command, each as a whole process, and compare answers."""

import shutil
import sys
from pathlib import Path

import yaml

from benchmarks import common
from shrinklab.data import texts
from shrinklab.evaluation import tasks
from shrinklab.records import JsonObject
from shrinklab.records.evaluation import TaskResult
from shrinklab.storage.atomic import read_json, write_json, write_text


def lm_eval_command(folder: Path, spec: tasks.TaskSpec, out: Path, dtype: str) -> list[str]:
    """Return arguments for Python. The task is lm-eval's own file, with only its data set replaced by files on disk."""
    import lm_eval

    task, source = spec.name, Path(str(texts.find_folder(spec.data_dir, spec.name)))
    files = {split: [str(path) for path in texts.data_files(source, split)] for split in ("test", "train")}
    config = {
        "include": str(next(Path(lm_eval.__file__).parent.glob(f"tasks/*/{task}.yaml"))),
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {split: paths for split, paths in files.items() if paths}},
    }
    if task == "arc_easy":
        config |= {
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "training_split": None,
            "validation_split": None,
        }
    write_text(out / "task" / "task.yaml", yaml.safe_dump(config | {"task": "on_disk", "tag": []}))
    batch = 1 if task == "gsm8k" else 16  # the faster for each
    options = f"--model hf --device cpu --batch_size {batch} --tasks on_disk --limit {spec.limit}".split()
    places = ["--log_samples", "--include_path", str(out / "task"), "--output_path", str(out / "samples")]
    return ["-m", "lm_eval", *options, *places, "--model_args", f"pretrained={folder},dtype={dtype}"]


def read_samples(out: Path) -> JsonObject:
    found: JsonObject = {}
    for sample in texts.read_table(next((out / "samples").rglob("samples_*.jsonl"))):
        for metric in sample["metrics"]:
            label = metric if sample["filter"] == "none" else f"{metric}, {sample['filter']}"
            found.setdefault(label, {})[str(sample["doc_id"])] = float(sample[metric])
    return found


def by_question(scores: TaskResult) -> JsonObject:
    return {
        label: {key.split("/")[1]: value for key, value in m.by_question.items()} for label, m in scores.metrics.items()
    }


def score_with_kit(folder: Path, spec: tasks.TaskSpec) -> JsonObject:
    from shrinklab.evaluation import cached_model, scorer
    from shrinklab.models import loading
    from shrinklab.runtime import arithmetic

    lm = scorer.SharedPrefixLM(cached_model.load(folder), loading.load_tokenizer(folder))
    with arithmetic.fast_linears():
        return by_question(tasks.score(lm, tasks.load(spec)))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--task", choices=["arc_easy", "gsm8k"], default="arc_easy")
    parser.add_argument("--questions", type=int, default=500)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "auto"], help="for lm_eval; `auto` is as loaded")
    parser.add_argument("--child", action="store_true", help="only score with the kit")
    options = parser.parse_args()
    out, folder = options.out.resolve() / "evaluating", options.checkpoint.resolve()
    spec = tasks.TaskSpec(options.task, options.questions, data_dir=str(options.data.resolve()))
    if options.child:
        write_json(out / "kit.json", score_with_kit(folder, spec))
        return
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    measured = {
        "shrinklab": common.timed([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child"], out / "kit.log")
    }
    answers = {"shrinklab": read_json(out / "kit.json")}
    for dtype in options.dtypes:
        command = lm_eval_command(folder, spec, out / dtype, dtype)
        measured[f"lm_eval, {dtype}"] = common.timed([sys.executable, *command], out / f"{dtype}.log")
        answers[f"lm_eval, {dtype}"] = read_samples(out / dtype)
    ours = answers["shrinklab"]
    rows = [
        {
            "scorer": name,
            "seconds": seconds,
            "over shrinklab": seconds / measured["shrinklab"][0],
            "peak_gb": memory,
            **{label: sum(values.values()) / len(values) for label, values in answers[name].items()},
            "results that differ": sum(
                value != ours[label][key] for label, values in answers[name].items() for key, value in values.items()
            ),
        }
        for name, (seconds, memory) in measured.items()
    ]
    common.publish(f"{options.task}, {options.questions} questions", rows, options.out / "evaluating.json")


if __name__ == "__main__":
    main()
