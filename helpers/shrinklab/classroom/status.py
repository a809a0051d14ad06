"""Where each attendee is, and what they hold."""

from shrinklab.classroom import leftovers, roster
from shrinklab.classroom.labs import open_labs
from shrinklab.cluster import nodes
from shrinklab.core.placement import device_kind
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, read_json
from shrinklab.storage import whereabouts


def status(settings: Settings, attendees: list[roster.Attendee] | None = None) -> Record:
    with open_labs(settings, attendees) as labs:

        def bucket(attendee: roster.Attendee, row: Record) -> None:
            with labs.bucket(attendee) as (s3, found):
                note = (
                    whereabouts.read(s3, attendee.prefix)
                    if attendees
                    else _own_whereabouts(Workspace(settings.workspace))
                )
            row.update(stage=note.get("stage", "not started"), verdict=note.get("verdict"))
            row["leftovers"] = [f"{len(found.uploads)} unfinished uploads"] if found.uploads else []

        def project(attendee: roster.Attendee, row: Record) -> None:
            if not attendee.namespace:
                return
            cluster = labs.project(attendee)
            pods = cluster.find("pods")
            active = [pod for pod in pods if not leftovers.is_finished(pod)]
            row["gpus"] = sum(_gpus(pod) for pod in active if pod["spec"].get("nodeName"))
            pending = [pod for pod in active if pod["status"].get("phase") == "Pending"]
            row["pending"] = [f"{pod['metadata']['name']} {nodes.why_waiting(pod)}".strip() for pod in pending]
            kinds = [kind for kind, _ in leftovers.in_project(cluster, pods, leftovers.RUNNING_KINDS)]
            row["leftovers"] = row.get("leftovers", []) + [
                f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)
            ]

        return {"attendees": roster.for_each(labs.attendees, bucket, project)}


def _gpus(pod: Record) -> int:
    limits = (
        item for each in pod["spec"]["containers"] for item in each.get("resources", {}).get("limits", {}).items()
    )
    return sum(int(count) for resource, count in limits if "GPU" in str(device_kind(resource)))


def _own_whereabouts(workspace: Workspace) -> Record:
    latest = max(workspace.root.glob("records/*/*.json"), key=lambda path: path.stat().st_mtime_ns, default=None)
    if latest is None:
        return {"stage": "download"} if any(workspace.root.glob("base/*.json")) else {}
    evaluation = latest.with_name("evaluate.json")
    judged = latest.stem != "quantize" and evaluation.exists()
    return {
        "stage": latest.stem,
        "verdict": ("pass" if read_json(evaluation)["verdict"]["passed"] else "FAIL") if judged else None,
    }
