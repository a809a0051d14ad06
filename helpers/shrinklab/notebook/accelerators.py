"""Examples for lesson 10: nodes to reason about, and a step that can be killed."""

import os
import shutil
import signal
import sys
import time

from shrinklab.api.download import download
from shrinklab.config.cluster import GKE_SPOT, parse_labels
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.models import model_folder, shortening
from shrinklab.openshift import kube, nodes
from shrinklab.records import JsonObject, Record
from shrinklab.records.model import Quantization
from shrinklab.runtime import digests, programs
from shrinklab.runtime.digests import fingerprint
from shrinklab.storage.workspace import Workspace

TPU_V5E = "cloud.google.com/gke-tpu-accelerator=tpu-v5-lite-podslice,cloud.google.com/gke-tpu-topology=2x2"
_GPU = "cloud.google.com/gke-accelerator="
EXAMPLE = [
    ("cpu", "", 0, ""),
    ("t4", "nvidia.com/gpu", 1, f"{_GPU}nvidia-tesla-t4"),
    ("l4", "nvidia.com/gpu", 1, f"{_GPU}nvidia-l4"),
    ("l4-spot", "nvidia.com/gpu", 1, f"{_GPU}nvidia-l4,{GKE_SPOT}"),
    ("amd", "amd.com/gpu", 1, ""),
    ("tpu", "google.com/tpu", 4, TPU_V5E),
]


class Attempt(Record):
    """One run of the quantize command. `weights` is a fingerprint of what it left, if anything."""

    attempt: str
    ending: str
    seconds: float
    weights: str | None


def example_nodes() -> list[JsonObject]:
    made = []
    for name, resource, count, labels in EXAMPLE:
        taints = ({resource: "present"} if count else {}) | parse_labels(GKE_SPOT if GKE_SPOT in labels else "")
        made.append({
            "metadata": {"name": name, "labels": parse_labels(labels)},
            "spec": {"taints": [{"key": key, "value": value, "effect": "NoSchedule"} for key, value in taints.items()]},
            "status": {"allocatable": {resource: str(count)} if count else {}},
        })  # fmt: skip
    return made


def offers_or_example(namespace: str) -> tuple[list[nodes.Offer], str]:
    """List the cluster's accelerators, or those of made-up nodes, with a title that says which."""
    try:
        if found := kube.Cluster(namespace).find("nodes"):
            return nodes.offers(found), "This cluster's nodes"
        reason = "The cluster has no nodes."
    except LabError as error:
        reason = str(error)
    return nodes.offers(example_nodes()), f"Made-up nodes. {reason}"


def shortened(settings: Settings) -> Settings:
    """Return settings for the model's first few blocks, in an empty scratch workspace."""
    scratch = settings.workspace / "cache" / "preemption"
    shutil.rmtree(scratch, ignore_errors=True)
    folder = shortening.first_blocks(download(settings), 3, Workspace(settings.workspace))
    return settings.replace(model_id=folder, workspace=scratch, num_calibration_samples=32)


def quantize_in_child(settings: Settings, kill_after: float | None = None) -> Attempt:
    """Run `shrinklab quantize`, and kill it if `kill_after` seconds pass once it has loaded the model."""
    workspace, name = Workspace(settings.workspace), settings.output_path
    flags, log = [word for item in settings.given().items() for word in ("-p", *item)], workspace.root / f"{name}.log"
    log.unlink(missing_ok=True)
    with programs.running([sys.executable, "-m", "shrinklab", "quantize", *flags], log) as process:
        programs.wait_until(lambda: b"Loading the model: done" in log.read_bytes(), process, log, seconds=600)
        if kill_after is not None:
            time.sleep(kill_after)
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if process.returncode > 0:
        raise LabError(programs.tail(log))
    weights = digests.of_folder(workspace.model(name), model_folder.weight_files(workspace.model(name)))
    seconds = kill_after or workspace.require(name, Quantization).seconds
    ending = "killed" if process.returncode else "finished"
    return Attempt(attempt=name, ending=ending, seconds=seconds, weights=fingerprint(weights) if weights else None)
