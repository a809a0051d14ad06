"""Time each stage through each entry point (command, notebook and local pipeline), in a fresh workspace."""

import json
import re
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

import yaml

from benchmarks import common
from shrinklab.config.settings import PROFILES, field_of
from shrinklab.records import JsonObject
from shrinklab.storage.atomic import read_json, write_text

NOTEBOOKS = {"check": "00", "download": "01", "quantize": "03", "evaluate": "04", "upload": "05"}
EXTRAS = {"load-test": "08", "tune": "09"}
Run = Callable[..., tuple[float, float]]


def settings_for(options: Namespace) -> JsonObject:
    data, usual = options.data.resolve(), PROFILES["quick"]
    articles = data / "wikitext-2-raw" / "wiki.test.raw"
    prompts = "".join(json.dumps({"text": part}) + "\n" for part in articles.read_text(encoding="utf-8").split(" . "))
    return {
        "profile": "quick",
        "model_id": options.model,
        "data_dir": str(data),
        "calibration_data": str(articles),
        "num_calibration_samples": options.times * usual["num_calibration_samples"],
        "eval_tasks": "arc_easy",
        "eval_limit": options.times * usual["eval_limit"],
        "prompts_data": str(write_text(options.out.resolve() / "prompts.jsonl", prompts)),
        "num_prompts": options.times * field_of("num_prompts").default,
    }


def by_command(run: Run, stages: dict[str, str], workspace: Path) -> JsonObject:
    measured = {stage: run(stage) for stage in stages}
    seconds, peaks = zip(*measured.values(), strict=True)
    return {**dict(zip(stages, seconds, strict=True)), "all": sum(seconds), "peak_gb": max(peaks)}


def by_notebook(run: Run, stages: dict[str, str], workspace: Path) -> JsonObject:
    total, _ = run("run", *stages.values())
    return {**dict(zip(stages, read_json(workspace / "runs" / "seconds.json").values(), strict=True)), "all": total}


def by_pipeline(run: Run, stages: dict[str, str], workspace: Path) -> JsonObject:
    """A step lasts from the first line of kfp's log that names it to the last."""
    total, _ = run("submit", "--local")
    log, row = (workspace / "runs" / "pipeline" / "run.log").read_text(encoding="utf-8"), {}
    for stage in NOTEBOOKS:
        first, *_, last = (
            datetime.strptime(stamp, "%H:%M:%S.%f") for stamp in re.findall(rf"(\d\d:[\d:.]+) .*ask \S*'{stage}'", log)
        )
        row[stage] = ((last - first) % timedelta(days=1)).total_seconds()
    return {**row, "all": total}


ENTRY_POINTS = {"command": by_command, "notebook": by_notebook, "pipeline": by_pipeline}


def measure(entry_point: str, options: Namespace) -> JsonObject:
    workspace = options.out.resolve() / f"by-{entry_point}"
    shutil.rmtree(workspace, ignore_errors=True)
    given = settings_for(options) | dict(options.p) | {"workspace": str(workspace)}
    file = write_text(workspace.with_suffix(".yaml"), yaml.safe_dump(given))

    def run(*words: str) -> tuple[float, float]:
        log = workspace.with_name(f"{workspace.name}-{words[0]}.log")
        return common.timed([sys.executable, "-m", "shrinklab", *words, "-f", file], log)

    row = {
        "entry_point": entry_point,
        **ENTRY_POINTS[entry_point](run, NOTEBOOKS | {name: EXTRAS[name] for name in options.also}, workspace),
    }
    print(row, file=sys.stderr, flush=True)
    return row


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--times", type=int, default=1, help="the usual calibration rows, prompts and questions")
    parser.add_argument("--only", nargs="+", choices=list(ENTRY_POINTS), default=list(ENTRY_POINTS))
    parser.add_argument("--also", nargs="+", choices=list(EXTRAS), default=[], help="stages that the pipeline lacks")
    parser.add_argument("-p", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="a setting")
    options = parser.parse_args(argv)
    rows = [measure(entry_point, options) for entry_point in options.only]
    common.publish(f"{options.model}, {options.times} times the usual data", rows, options.out / "doors.json")


if __name__ == "__main__":
    main()
