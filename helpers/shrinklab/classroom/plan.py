"""Size a class, and write the manifests that set it up."""

import json
import math
import re
import secrets
from pathlib import Path

from kubernetes.utils import parse_quantity

from shrinklab.api.common import on_this_machine
from shrinklab.classroom import manifests, workbench
from shrinklab.classroom.roster import Attendee
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.notebook import runner
from shrinklab.openshift import kube
from shrinklab.openshift.placement import Placement
from shrinklab.openshift.pod_setup import STEP_REQUESTS
from shrinklab.records import JsonObject, Record
from shrinklab.runtime.progress import say
from shrinklab.serving import vllm_program
from shrinklab.storage.atomic import read_json, write_text
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace
from shrinklab.workflows.preflight import model_size

GB = 1e9
ENVIRONMENT_GB, WHEELS_GB = 9, 4  # the larger of the kit's two locks on Linux, installed and as downloads
VLLM_GB, VLLM_WHEELS_GB = max(vllm_program.INSTALLED_BYTES.values()) / GB, 4.2  # for a workbench with a GPU
PIPELINE_SERVER = {"cpus": 1.3, "memory_gib": 3.4, "storage_gb": 10}  # what OpenShift AI requests for each
# Settings that differ between the instructor's machine and an attendee's workbench.
NOT_SHARED = ("workspace", "output_path", "overwrite", "namespace", "s3_prefix", "pipeline_url", "minio_image")


class ClassPlan(Record):
    attendees: int
    gpus: int
    gpus_if_workbenches_stay_on_while_serving: int
    cpus: float  # requested by all workbenches and pipeline servers
    memory_gib: float
    more_cpus_during_runs: int
    more_memory_gib_during_runs: float
    workbench_storage_gb: int
    pipeline_server_storage_gb: int
    bucket_storage_gb: int
    pipeline_storage: str
    pipeline_runs_a_day_in_the_quota: int
    download_gb: float
    download_gb_with_prefetch: float
    minutes_for_the_main_job: int
    minutes_for_all_lessons: int
    minutes_of_waiting_in_the_rehearsal: float | None
    manifests: list[Path]


def plan(settings: Settings, attendees: list[Attendee]) -> ClassPlan:
    """Write the class's manifests into the workspace, and return what it needs. Keys made earlier are kept."""
    if nameless := [attendee.name for attendee in attendees if not attendee.namespace]:
        raise LabError(f"'{nameless[0]}' has no namespace. Fill that column in for everyone.")
    workspace, count = Workspace(settings.workspace), len(attendees)
    model = model_size(settings.model, workspace, PrefetchCache(settings.data.prefetched, workspace)).bytes / GB
    secret, placement = settings.storage.secret_name, Placement.of(settings.placement)
    # On disk: the base, three quantized models and their GGUF copies. In S3: the base, three models and one staged.
    installed, wheels = (
        ENVIRONMENT_GB + VLLM_GB * bool(placement.count),
        WHEELS_GB + VLLM_WHEELS_GB * bool(placement.count),
    )
    home, bucket = math.ceil(installed + 5 * model + 2), math.ceil(3.5 * model * count + 2 * model + 1)
    folder = workspace.folder("class")
    kept = read_json(folder / "keys.json") if (folder / "keys.json").exists() else {}
    keys = {name: secrets.token_hex(20) for name in (manifests.ADMIN, *(a.namespace for a in attendees))} | kept
    write_text(folder / "keys.json", json.dumps(keys), mode=0o600)
    shared = {"prefetched": f"s3://{manifests.PREFETCH_BUCKET}", **_for_workbenches(settings)}
    files = {
        "storage.yaml": manifests.storage(attendees, keys, bucket, settings.cluster.minio_image),
        "attendees.yaml": [],
    }
    for attendee in attendees:
        files["attendees.yaml"] += manifests.lab(attendee, keys[attendee.namespace], secret, placement, home)
        files["attendees.yaml"] += workbench.manifests(attendee, shared, secret, placement)
    for name, objects in files.items():
        write_text(folder / name, kube.as_yaml(objects), mode=0o600)
    rehearsal = workspace.root / "runs" / "seconds.json"
    waited = round(sum(read_json(rehearsal).values()) / 60, 1) if rehearsal.exists() else None
    step_cpus, step_memory = STEP_REQUESTS["quantize"]
    return ClassPlan(
        attendees=count,
        gpus=count * placement.count,
        gpus_if_workbenches_stay_on_while_serving=2 * count * placement.count,
        cpus=round(count * (workbench.CPUS + PIPELINE_SERVER["cpus"]), 1),
        memory_gib=round(count * (workbench.MEMORY_GIB + PIPELINE_SERVER["memory_gib"]), 1),
        more_cpus_during_runs=count * int(step_cpus),
        more_memory_gib_during_runs=round(count * int(parse_quantity(step_memory)) / 2**30, 1),
        workbench_storage_gb=home * count,
        pipeline_server_storage_gb=round(count * PIPELINE_SERVER["storage_gb"]),
        bucket_storage_gb=bucket,
        pipeline_storage=f"{count} x {settings.volume.pvc_size} for each run, for up to a day",
        pipeline_runs_a_day_in_the_quota=manifests.RUNS_PER_DAY,
        download_gb=round(count * (model + wheels), 1),
        download_gb_with_prefetch=round(model + count * wheels, 1),
        minutes_for_the_main_job=_minutes([]),
        minutes_for_all_lessons=_minutes(["all"]),
        minutes_of_waiting_in_the_rehearsal=waited,
        manifests=[folder / name for name in files],
    )


def _for_workbenches(settings: Settings) -> JsonObject:
    """Return the settings that the instructor gave, as far as they hold in an attendee's workbench."""
    local = on_this_machine(settings)
    for name, value in local.items():
        say(f"The workbenches cannot read {value}, so they do not get {name}. An s3:// address would reach them.")
    return {name: value for name, value in settings.given().items() if name not in (*NOT_SHARED, *local)}


def _minutes(numbers: list[str]) -> int:
    """Add up the minutes that these notebooks state at their tops."""
    texts = (path.read_text(encoding="utf-8") for path in runner.notebooks(numbers))
    return sum(int(minutes) for text in texts for minutes in re.findall(r"\*\*Minutes:\*\* (\d+)", text))
