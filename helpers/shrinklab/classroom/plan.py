"""Size a class, and write the manifests that set it up."""

import json
import math
import re
import secrets
from pathlib import Path

from shrinklab.classroom import manifests
from shrinklab.classroom.roster import Attendee
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.notebook import runner
from shrinklab.openshift import kube
from shrinklab.openshift.placement import Placement
from shrinklab.records import Record
from shrinklab.storage.atomic import read_json, write_text
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace
from shrinklab.workflows.preflight import model_size

GB = 1e9
ENVIRONMENT_GB, WHEELS_GB = 7, 4  # requirements.txt on Linux, installed and as downloads


class ClassPlan(Record):
    attendees: int
    gpus: int
    gpus_if_workbenches_stay_on_while_serving: int
    workbench_storage_gb: int
    bucket_storage_gb: int
    pipeline_storage: str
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
    workbench, bucket = math.ceil(ENVIRONMENT_GB + 5 * model + 2), math.ceil(3.5 * model * count + 2 * model + 1)
    folder = workspace.folder("class")
    kept = read_json(folder / "keys.json") if (folder / "keys.json").exists() else {}
    keys = {name: secrets.token_hex(20) for name in (manifests.ADMIN, *(a.namespace for a in attendees))} | kept
    write_text(folder / "keys.json", json.dumps(keys), mode=0o600)
    files = {"storage.yaml": manifests.storage(attendees, keys, bucket)}
    files["attendees.yaml"] = [
        each for a in attendees for each in manifests.lab(a, keys[a.namespace], secret, placement, workbench)
    ]
    for name, objects in files.items():
        write_text(folder / name, kube.as_yaml(objects), mode=0o600)
    rehearsal = workspace.root / "runs" / "seconds.json"
    waited = round(sum(read_json(rehearsal).values()) / 60, 1) if rehearsal.exists() else None
    return ClassPlan(
        attendees=count,
        gpus=count * placement.count,
        gpus_if_workbenches_stay_on_while_serving=2 * count * placement.count,
        workbench_storage_gb=workbench * count,
        bucket_storage_gb=bucket,
        pipeline_storage=f"{count} x {settings.volume.pvc_size}, during runs",
        download_gb=round(count * (model + WHEELS_GB), 1),
        download_gb_with_prefetch=round(model + count * WHEELS_GB, 1),
        minutes_for_the_main_job=_minutes([]),
        minutes_for_all_lessons=_minutes(["all"]),
        minutes_of_waiting_in_the_rehearsal=waited,
        manifests=[folder / name for name in files],
    )


def _minutes(numbers: list[str]) -> int:
    """Add up the minutes that these notebooks state at their tops."""
    texts = (path.read_text(encoding="utf-8") for path in runner.notebooks(numbers))
    return sum(int(minutes) for text in texts for minutes in re.findall(r"\*\*Minutes:\*\* (\d+)", text))
