"""Quantize one model with the kit and with its peers, on the same rows, and judge each checkpoint from disk."""

import json
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks import common
from shrinklab.api.download import download
from shrinklab.config.job import BUNDLED_TASK
from shrinklab.config.settings import Settings
from shrinklab.data import texts
from shrinklab.data.reader import DataReader
from shrinklab.evaluation import task_results, tasks
from shrinklab.evaluation.cached_model import CachedModel
from shrinklab.models import loading
from shrinklab.records import JsonObject
from shrinklab.runtime import digests, kit
from shrinklab.runtime.digests import fingerprint
from shrinklab.storage.atomic import write_text
from shrinklab.storage.workspace import Workspace


def _stock(scheme: str, recipe: str, dtype: str = "float32") -> JsonObject:
    return {"runner": "stock", "type": scheme, "recipe": recipe, "dtype": dtype}


def _ours(scheme: str, effort: str = "normal", **more: Any) -> JsonObject:
    return {"runner": "ours", "type": scheme, "effort": effort, **more}


CONTENDERS = {
    "int4-matched": _ours("int4"),
    "int4-matched-high": _ours("int4", "high"),
    "int4-matched-avx2": _ours("int4", env=common.AVX2_ONLY),
    "int4-published": _stock("int4", "gptq", "bfloat16"),
    "int4-fast-stock": _stock("int4", "gptq"),
    "int4-rtn": _stock("int4", "rtn", "bfloat16"),
    "int4-awq": _stock("int4", "awq"),
    "int4-autoround": _stock("int4", "autoround"),
    "int4-gptaq": {"runner": "gptaq", "type": "int4"},
    "int8-matched": _ours("int8"),
    "int8-fast-stock": _stock("int8", "smooth"),
    "fp8-matched": _ours("fp8"),
    "fp8-rtn": _stock("fp8", "rtn", "bfloat16"),
}
# The kit runs a stock method for these, so their peer is the same recipe through llmcompressor alone.
FOUR_BIT_FLOATS = ("nvfp4", "nvfp4a16", "mxfp4")
for _scheme in FOUR_BIT_FLOATS:
    CONTENDERS |= {f"{_scheme}-kit": _ours(_scheme), f"{_scheme}-fast-stock": _stock(_scheme, "plain-gptq")}
SLOW = ["int4-awq", "int4-autoround", "int4-gptaq", "int4-matched-avx2"]
SLOW += [name for name, contender in CONTENDERS.items() if contender["type"] in FOUR_BIT_FLOATS]


def corpora(name: str, data: Path) -> tuple[str, str, str]:
    """Return calibration text, other text of the same kind, and text of another kind."""

    def joined(rows: list[JsonObject]) -> str:
        return "\n\n".join(map(texts.as_text, rows))

    if name == "bundled":
        calibration, heldout = (
            joined(texts.read_rows(str(kit.BUNDLED / f"{n}.jsonl"), "")) for n in ("calibration", "heldout")
        )
        return calibration, heldout, " ".join(row["question"] for row in texts.read_table(kit.BUNDLED / "quiz.jsonl"))
    if name == "wiki":
        same = (data / "wikitext-2-raw" / "wiki.test.raw").read_text(encoding="utf-8")
        other = [f"{row['question']}\n{row['answer']}" for row in texts.read_table(data / "gsm8k" / "test.jsonl")]
    else:
        same = joined(texts.read_rows(str(data / "oasst1" / "conversations.jsonl"), ""))
        articles = json.loads((data / "xquad" / "xquad.en.json").read_bytes())["data"]
        other = [paragraph["context"] for article in articles for paragraph in article["paragraphs"]]
    return same[len(same) // 4 :], same[: len(same) // 4], "\n\n".join(other)


def spread(tokenizer: Any, text: str, count: int, length: int) -> list[list[int]]:
    """Cut rows of full length, evenly spaced through the text."""
    ids = tokenizer(text, verbose=False).input_ids
    gap = max(length, len(ids) // count)
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, gap)][:count]


def with_calibration(
    settings: Settings, tokenizer: Any, text: str, count: int, length: int
) -> tuple[Settings, list[list[int]]]:
    """Return settings that calibrate on passages of the text, and the rows that they give, for the peers."""
    passages = tokenizer.batch_decode(spread(tokenizer, text, count, length + 8))
    file = write_text(settings.workspace / "calibration.jsonl", texts.as_json_lines({"text": p} for p in passages))
    settings = settings.replace(calibration_data=file, num_calibration_samples=count, max_seq_length=length)
    read = DataReader(settings.data, Workspace(settings.workspace)).calibration(settings.calibration)
    return settings, read.tokenize(tokenizer, loading.load_config(download(settings).path))


def run(options: Namespace) -> list[JsonObject]:
    out = options.out.resolve()
    settings = Settings.of(profile="quick", workspace=out, model_id=options.model)
    workspace, base = Workspace(out), download(settings)
    tokenizer = loading.load_tokenizer(base.path)
    calibration, near, far = corpora(options.text, options.data)
    settings, rows = with_calibration(settings, tokenizer, calibration, options.rows, options.length)
    heldout = {"near": spread(tokenizer, near, 8, options.length), "far": spread(tokenizer, far, 4, options.length)}
    task = BUNDLED_TASK if options.text == "bundled" else "arc_easy"
    with workspace.quiet():
        loaded = (
            [tasks.load(tasks.TaskSpec(task, options.questions, data_dir=str(options.data)))]
            if options.questions
            else []
        )

    def accuracy(model: CachedModel) -> JsonObject:
        with model:
            return {
                name: result.metrics["acc"].by_task[name]
                for name, result in task_results.results(model, loaded).items()
            }

    original = CachedModel("base", base.path, base.digest, tokenizer, workspace)
    references = {name: original.reference(each) for name, each in heldout.items()}
    results = [{"contender": "base", "mb": base.bytes / 1e6, **accuracy(original)}]
    for name in options.only or [name for name in CONTENDERS if options.slow or name not in SLOW]:
        contender, folder = CONTENDERS[name], workspace.folder("checkpoints") / name
        if contender["runner"] == "gptaq" and not options.gptqmodel_python:
            continue
        shutil.rmtree(folder, ignore_errors=True)
        own = settings.replace(quantization_type=contender["type"], effort=contender.get("effort"), output_path=name)
        job = contender | {"base": str(base.path), "out": str(folder), "rows": rows, "group_size": base.group_sizes[0]}
        python = options.gptqmodel_python if contender["runner"] == "gptaq" else sys.executable
        env = contender.get("env", {}) | {"GPTQMODEL_CPU_WORKERS": "2"}
        costs = common.contend(job | {"settings": own.given()}, folder.with_suffix(".json"), python, env)
        model = CachedModel(name, folder, fingerprint(digests.of_folder(folder)), tokenizer, workspace)
        close = {key: model.closeness(each, references[key]) for key, each in heldout.items()}
        stored = folder.with_name(f"{name}-packed") if contender["runner"] == "gptaq" else folder
        results[0]["perplexity"] = close["near"].base_perplexity
        results.append({
            "contender": name,
            **costs,
            "mb": sum(file.stat().st_size for file in stored.glob("*.safetensors")) / 1e6,
            "kl_near": close["near"].kl,
            "kl_far": close["far"].kl,
            "perplexity": close["near"].perplexity,
            **accuracy(model),
        })  # fmt: skip
        print(results[-1], file=sys.stderr, flush=True)
    return with_ratios(results)


def with_ratios(results: list[JsonObject]) -> list[JsonObject]:
    """Add each contender's figures as ratios to the stock one of its type."""
    by_name = {row["contender"]: row for row in results}
    for name, row in by_name.items():
        scheme = name.partition("-")[0]
        if peer := by_name.get(f"{scheme}-fast-stock") or by_name.get(f"{scheme}-rtn"):
            row |= {f"{key}_ratio": row[key] / peer[key] for key in ("seconds", "peak_gb", "kl_near", "kl_far")}
    return results


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--text", choices=["wiki", "chat", "bundled"], default="wiki")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--questions", type=int, default=500, help="of ARC-Easy; 0 for none")
    parser.add_argument("--slow", action="store_true", help=f"also run {', '.join(SLOW)}")
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS))
    parser.add_argument("--gptqmodel-python", help="the Python of an environment that has gptqmodel")
    options = parser.parse_args(argv)
    title = f"{options.model}, {options.rows} x {options.length} tokens of {options.text}"
    common.publish(title, run(options), options.out / "quantizing.json")


if __name__ == "__main__":
    main()
