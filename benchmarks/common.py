"""What the benchmarks share."""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from shrinklab.config.settings import PROFILES
from shrinklab.records import JsonObject
from shrinklab.report.tables import Table
from shrinklab.runtime import kit
from shrinklab.storage.atomic import read_json, write_json

# Holds a processor that has AVX-512 and bfloat16 to what an older one has.
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--model", default=PROFILES["quick"]["model_id"])
    made.add_argument("--data", type=Path, default=kit.ROOT.parent / "shared" / "data", help="see docs/benchmarks.md")
    made.add_argument("--out", type=Path, default=Path("workspace/benchmarks"))
    return made


def timed(command: Sequence[object], log: Path, env: Mapping[str, str] = {}) -> tuple[float, float]:
    """Run a command, and return its seconds and its peak memory in GB."""
    started = time.monotonic()
    with log.open("w", encoding="utf-8") as output:
        child = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env={**os.environ, **env}, cwd=kit.ROOT
        )
        peak_kb = 0
        # The figure that wait4 gives would start from this process's own size.
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_bytes()
            peak_kb = max([peak_kb, *map(int, re.findall(rb"VmHWM:\s*(\d+)", status))])
            time.sleep(0.05)
    if child.returncode:
        raise RuntimeError(f"{log} says why this failed: {command}")
    return time.monotonic() - started, peak_kb * 1024 / 1e9


def contend(job: JsonObject, file: Path, python: str = sys.executable, env: Mapping[str, str] = {}) -> dict[str, float]:
    """Run a job of contenders.py, which is kept with its log at `file`. Returns its seconds and peaks of memory."""
    _, memory = timed([python, "-m", "benchmarks.contenders", write_json(file, job)], file.with_suffix(".log"), env)
    return read_json(file.with_suffix(".result")) | {"peak_gb": memory}


def publish(title: str, rows: list[JsonObject], path: Path) -> None:
    write_json(path, rows)
    print(Table(title, rows), flush=True)
