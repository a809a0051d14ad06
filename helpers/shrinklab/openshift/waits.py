"""Why pods are not running yet: their own status, their volumes' events, and the project's quota."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from kubernetes.utils import parse_quantity

from shrinklab.errors import LabError
from shrinklab.openshift import kube, nodes
from shrinklab.records import JsonObject
from shrinklab.runtime.progress import say

POLL_SECONDS = 3.0
T = TypeVar("T")


def is_finished(pod: JsonObject) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def claims_of(pod: JsonObject) -> list[str]:
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return [claim["claimName"] for claim in claims if claim]


def events(cluster: kube.Cluster, kind: str, name: str) -> list[JsonObject]:
    """List an object's events, oldest first, or none if this user may not."""
    with suppress(kube.Forbidden):
        found = cluster.find("events", fields=f"involvedObject.kind={kind},involvedObject.name={name}")
        return sorted(found, key=lambda event: event.get("lastTimestamp") or "")
    return []


def volume_failures(cluster: kube.Cluster, pods: list[JsonObject]) -> list[str]:
    """Say why each unbound volume of a pending pod cannot be made. Only the claim's events hold the cause."""
    pending = (pod for pod in pods if pod.get("status", {}).get("phase") == "Pending")
    lines = []
    for name in dict.fromkeys(claim for pod in pending for claim in claims_of(pod)):
        if (cluster.get("persistentvolumeclaims", name) or {}).get("status", {}).get("phase") == "Pending":
            warnings = [event for event in events(cluster, "PersistentVolumeClaim", name) if event["type"] == "Warning"]
            remedy = "Set storage_class and access_mode to a pair that the cluster offers."
            lines += [f"The volume {name} cannot be made: {event['message']}. {remedy}" for event in warnings[-1:]]
    return lines


def spent_quotas(cluster: kube.Cluster) -> dict[str, str]:
    """Describe each resource of which the project has used its whole quota, by the resource's name."""
    spent = {}
    with suppress(kube.Forbidden):
        for quota in cluster.find("resourcequotas"):
            used, hard = (quota.get("status", {}).get(key, {}) for key in ("used", "hard"))
            for resource in (name for name in used if parse_quantity(used[name]) >= parse_quantity(hard[name])):
                spent[resource] = (
                    f"The project has used its quota of {resource} ({used[resource]} of {hard[resource]})."
                )
    return spent


def reasons(cluster: kube.Cluster, pods: list[JsonObject]) -> list[str]:
    """Say what holds up some work that has these pods. With no unfinished pod, the quota may be refusing one."""
    if active := [pod for pod in pods if not is_finished(pod)]:
        return [*volume_failures(cluster, active), *filter(None, map(nodes.why_waiting, active))]
    remedy = "If this waits, stop a workbench or a model server, or ask for more."
    return [f"{line} {remedy}" for line in spent_quotas(cluster).values()]


def wait_for(question: Callable[[], T | None], why_not: Callable[[], str], what: str, seconds: float) -> T:
    """Poll `question` until it gives an answer, and print each new reason for the wait."""
    deadline, said = time.monotonic() + seconds, ""
    while not (answer := question()):
        if (reason := why_not()) != said:
            say(f"Waiting for {what}. {(said := reason)}")
        if time.monotonic() > deadline:
            raise LabError(f"{what} is not ready after {seconds:.0f} s. {reason}")
        time.sleep(POLL_SECONDS)
    return answer
