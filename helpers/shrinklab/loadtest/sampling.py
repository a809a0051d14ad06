"""Samples of the server's Prometheus gauges and of the GPU's use, taken during a load test."""

import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

from shrinklab.errors import LabError
from shrinklab.serving.server import Server

GAUGES = ("running", "waiting", "processing", "deferred", "cache_usage", "queue_size", "batch_current_size", "gpu_util")


def _sample(server: Server) -> dict[str, float]:
    values = {}
    with suppress(LabError, ValueError):
        for family in text_string_to_metric_families(server.request("/metrics").text):
            if family.type == "gauge" and any(sign in family.name.lower() for sign in GAUGES):
                values[family.name] = sum(sample.value for sample in family.samples)
    if server.process and shutil.which("nvidia-smi"):  # this machine's GPU says nothing about a server elsewhere
        query = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", "--id=0"]
        with suppress(subprocess.SubprocessError, ValueError):
            values["gpu_percent"], values["gpu_memory_mib"] = map(float, subprocess.check_output(query).split(b","))
    return values


@contextmanager
def watching(server: Server) -> Iterator[list[dict[str, float]]]:
    """Yield a list that gains a sample every second, for as long as the server offers any."""
    samples: list[dict[str, float]] = []
    started, finished = time.monotonic(), threading.Event()

    def watch() -> None:
        while not finished.wait(1) and (values := _sample(server)):
            samples.append({"at_s": round(time.monotonic() - started, 1), **values})

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        finished.set()
