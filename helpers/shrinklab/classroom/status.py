"""Where each attendee is, and what they hold."""

from dataclasses import dataclass, field

from shrinklab.classroom import leftovers, roster
from shrinklab.classroom.labs import open_labs
from shrinklab.config.settings import Settings
from shrinklab.openshift import waits
from shrinklab.openshift.placement import device_kind
from shrinklab.records import JsonObject
from shrinklab.records.model import Quantization
from shrinklab.storage import attendee_progress, verdicts
from shrinklab.storage.attendee_progress import AttendeeProgress
from shrinklab.storage.workspace import NOTEBOOK_OF, Workspace


@dataclass
class LabStatus(roster.LabRow):
    stage: str | None = None  # the last that finished
    verdict: str | None = None
    gpus: int | None = None
    leftovers: list[str] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)  # pods, each with the reason for its wait


def status(settings: Settings, attendees: list[roster.Attendee] | None = None) -> list[LabStatus]:
    """Look into each attendee's bucket and project, or with no roster into the caller's."""
    with open_labs(settings, attendees) as labs:

        def bucket(attendee: roster.Attendee, row: LabStatus) -> None:
            with labs.bucket(attendee) as (s3, found):
                note = attendee_progress.read(s3, attendee.prefix) if attendees else _own(Workspace(settings.workspace))
            row.stage, row.verdict = (note.stage, note.verdict) if note else ("not started", None)
            row.leftovers += [f"{len(found.uploads)} unfinished uploads"] if found.uploads else []

        def project(attendee: roster.Attendee, row: LabStatus) -> None:
            if not attendee.namespace:
                return
            cluster = labs.project(attendee)
            pods = cluster.find("pods")
            active = [pod for pod in pods if not waits.is_finished(pod)]
            row.gpus = sum(_gpus(pod) for pod in active if pod["spec"].get("nodeName"))
            pending = [pod for pod in active if pod["status"].get("phase") == "Pending"]
            row.pending = [" ".join([pod["metadata"]["name"], *waits.reasons(cluster, [pod])]) for pod in pending]
            kinds = [kind for kind, _ in leftovers.in_project(cluster, pods, leftovers.RUNNING_KINDS)]
            row.leftovers += [f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)]

        return roster.for_each(labs.attendees, LabStatus, bucket, project)


def _gpus(pod: JsonObject) -> int:
    limits = (
        item for each in pod["spec"]["containers"] for item in each.get("resources", {}).get("limits", {}).items()
    )
    return sum(int(count) for resource, count in limits if "GPU" in str(device_kind(resource)))


def _own(workspace: Workspace) -> AttendeeProgress | None:
    """Work out the caller's progress from the newest record in their workspace."""
    records = (path for stage in NOTEBOOK_OF for path in workspace.root.glob(f"records/*/{stage}.json"))
    latest = max(records, key=lambda path: path.stat().st_mtime_ns, default=None)
    if latest is None:
        return AttendeeProgress(stage="download") if any(workspace.root.glob("base/*.json")) else None
    made = workspace.find(latest.parent.name, Quantization)
    judgement = verdicts.latest(made.output_path, made.files, workspace) if made else None
    return AttendeeProgress(stage=latest.stem, verdict=judgement.verdict.label if judgement else None)
