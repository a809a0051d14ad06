"""What a cluster's nodes offer, and why a pod is waiting for one."""

from dataclasses import dataclass

from shrinklab.config.cluster import GKE_PREEMPTIBLE, GKE_SPOT, parse_labels
from shrinklab.openshift.placement import Placement, device_kind
from shrinklab.records import JsonObject

PRODUCT_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "cloud.google.com/gke-tpu-accelerator")
SPOT_LABELS = parse_labels(f"{GKE_SPOT},{GKE_PREEMPTIBLE}")


@dataclass(frozen=True)
class Offer:
    """One kind of accelerator on one node. `resource` is blank on a node that has none."""

    node: str
    resource: str
    count: int
    node_selector: str  # picks nodes with this product
    spot: bool
    labels: dict[str, str]
    taints: list[JsonObject]


def offers(nodes: list[JsonObject]) -> list[Offer]:
    """List each accelerator of each node, and each node that has none."""
    rows = []
    for node in nodes:
        labels = node["metadata"].get("labels", {})
        devices = {
            name: int(n) for name, n in node["status"].get("allocatable", {}).items() if device_kind(name) and n != "0"
        }
        for resource, count in devices.items() or [("", 0)]:
            selector = next((f"{key}={labels[key]}" for key in PRODUCT_LABELS if key in labels), "")
            spot, taints = bool(SPOT_LABELS.items() & labels.items()), node["spec"].get("taints", [])
            rows.append(Offer(node["metadata"]["name"], resource, count, selector, spot, labels, taints))
    return rows


def obstacle(placement: Placement, offer: Offer) -> str:
    """Say why the scheduler would pass over this node even when it is idle; empty if it would not."""
    for key, value in placement.node_selector.items():
        if offer.labels.get(key) != value:
            return f"lacks the label {key}={value}"
    for taint in offer.taints:
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(each, taint) for each in placement.tolerations):
            return f"has the untolerated taint {taint['key']}"
    if placement.count and (offer.resource != placement.resource or offer.count < placement.count):
        return f"Insufficient {placement.resource}"
    return ""


def _tolerates(toleration: JsonObject, taint: JsonObject) -> bool:
    return all(taint.get(field) == toleration[field] for field in ("key", "value", "effect") if field in toleration)


def why_waiting(pod: JsonObject) -> str:
    """Say why a pod is not running, from its status, with the usual remedy. Empty if its status gives no reason."""
    status = pod.get("status", {})
    said = [
        c.get("message", "")
        for c in status.get("conditions", [])
        if c["type"] == "PodScheduled" and c["status"] == "False"
    ]
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        for state in (container["state"].get("waiting"), container.get("lastState", {}).get("terminated")):
            if state and state.get("reason") not in ("PodInitializing", "ContainerCreating", "Completed"):
                said.append(f"{container['name']}: {state.get('reason')} {state.get('message', '')}".strip())
    remedies = {
        "Insufficient": "All are taken: stop a workbench or a model server, or wait for a pool to scale up.",
        "untolerated taint": "Add that taint to the tolerations setting.",
        "didn't match": "No node has the labels in node_selector.",
        "PersistentVolumeClaim": "The volume is unbound: check storage_class and access_mode.",
        "ImagePull": "The image cannot be pulled: check its name and the pull secret.",
        "OOMKilled": "It ran out of memory: use a smaller model, or more memory.",
        "storage-initializer": "The model could not be fetched: check the connection and the path.",
    }
    text = " ".join(said)
    return " ".join([text, *(remedy for sign, remedy in remedies.items() if sign in text)]).strip()
