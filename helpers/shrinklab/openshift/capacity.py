"""What the cluster's GPUs can do for this project, found with a project admin's rights."""

import secrets
import time
from contextlib import suppress

from shrinklab.openshift import kube, nodes, waits
from shrinklab.openshift.placement import Placement
from shrinklab.openshift.pod_setup import STOCK_IMAGE

PROBE_SECONDS = 15.0  # an autoscaler looks at unschedulable pods every 10 s
GKE_CAPABILITIES = {
    "nvidia-tesla-t4": (7, 5),
    "nvidia-tesla-a100": (8, 0),
    "nvidia-l4": (8, 9),
    "nvidia-h100-80gb": (9, 0),
}


def why_no_accelerator(cluster: kube.Cluster, placement: Placement) -> str:
    """Say why a pod with this placement would have to wait. Empty if it can be scheduled, or a node is being added.

    A project admin cannot see other projects' pods. So this asks the scheduler, with a pod that it then deletes.
    """
    name, resources = f"shrinklab-probe-{secrets.token_hex(4)}", {"cpu": "10m", "memory": "32Mi", **placement.limits}
    container = {"name": "probe", "image": STOCK_IMAGE, "command": ["true"], "resources": {"limits": resources}}
    spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [container]}
    try:
        cluster.apply(kube.manifest("Pod", name, spec=spec | placement.pod_fields()))
    except kube.Forbidden as error:
        return str(error)
    try:
        deadline = time.monotonic() + PROBE_SECONDS
        while not (pod := cluster.get("pods", name) or {"spec": {}})["spec"].get("nodeName"):
            if any(event["reason"] == "TriggeredScaleUp" for event in waits.events(cluster, "Pod", name)):
                break
            if time.monotonic() > deadline:
                return nodes.why_waiting(pod) or "The scheduler found no node."
            time.sleep(0.3)
        return ""
    finally:
        cluster.delete("pods", name)


def compute_capability(cluster: kube.Cluster, placement: Placement) -> tuple[int, int] | None:
    """Return the compute capability of the NVIDIA GPUs that suit this placement, if it is known and they agree."""
    if not placement.count or not placement.resource.startswith("nvidia.com/"):
        return None
    candidates = [placement.node_selector]
    with suppress(kube.Forbidden):
        offers = nodes.offers(cluster.find("nodes"))
        candidates = [offer.labels for offer in offers if not nodes.obstacle(placement, offer)] or candidates
    found = set(map(_capability, candidates))
    return found.pop() if len(found) == 1 else None


def _capability(labels: dict[str, str]) -> tuple[int, int] | None:
    major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}", "") for part in ("major", "minor"))
    if major.isdigit() and minor.isdigit():
        return int(major), int(minor)
    return GKE_CAPABILITIES.get(labels.get("cloud.google.com/gke-accelerator", ""))
