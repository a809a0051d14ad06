"""What a cluster's nodes offer, and why a pod is waiting for one."""

from shrinklab.core.placement import GKE_PREEMPTIBLE, GKE_SPOT, Placement, device_kind, parse_labels
from shrinklab.core.workspace import Record

PRODUCT_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "cloud.google.com/gke-tpu-accelerator")
SPOT_LABELS = parse_labels(f"{GKE_SPOT},{GKE_PREEMPTIBLE}")


def offers(nodes: list[Record]) -> list[Record]:
    """One row for each accelerator of each node, and one for a node without any."""
    rows = []
    for node in nodes:
        labels = node["metadata"].get("labels", {})
        devices = {
            name: int(n) for name, n in node["status"].get("allocatable", {}).items() if device_kind(name) and n != "0"
        }
        for resource, count in devices.items() or [("", 0)]:
            rows.append({
                "node": node["metadata"]["name"],
                "resource": resource,
                "count": count,
                "node_selector": next((f"{key}={labels[key]}" for key in PRODUCT_LABELS if key in labels), ""),
                "spot": bool(SPOT_LABELS.items() & labels.items()),
                "labels": labels,
                "taints": node["spec"].get("taints", []),
            })  # fmt: skip
    return rows


def obstacle(placement: Placement, offer: Record) -> str:
    """Why the scheduler would pass over this node even when it is idle; empty if it would not."""
    for key, value in placement.node_selector.items():
        if offer["labels"].get(key) != value:
            return f"lacks the label {key}={value}"
    for taint in offer["taints"]:
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(each, taint) for each in placement.tolerations):
            return f"has the untolerated taint {taint['key']}"
    if placement.count and (offer["resource"] != placement.resource or offer["count"] < placement.count):
        return f"Insufficient {placement.resource}"
    return ""


def _tolerates(toleration: Record, taint: Record) -> bool:
    return all(taint.get(field) == toleration[field] for field in ("key", "value", "effect") if field in toleration)


def why_waiting(pod: Record) -> str:
    """A pod's own account of why it is not running, with the usual remedy; empty if it has no complaint."""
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
