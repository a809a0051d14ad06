"""Where a pod should run. One type serves pipeline steps, InferenceServices and Katib trials."""

import re
from dataclasses import dataclass, field
from typing import Any, Self

from shrinklab.core.errors import LabError

KEY = r"(?:[a-z0-9][a-z0-9.-]{0,252}/)?[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
VALUE = r"(?:[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?)?"
RESOURCE = r"^[a-z0-9][a-z0-9.-]*/[A-Za-z0-9][A-Za-z0-9._-]*$"
GKE_SPOT = "cloud.google.com/gke-spot=true"
GKE_PREEMPTIBLE = "cloud.google.com/gke-preemptible=true"
# Everything that the kit creates in a cluster carries this label, and `reset` removes nothing without it.
MANAGED = {"app.kubernetes.io/managed-by": "shrinklab"}
PVC_SUFFIX = "-shrinklab"  # a pipeline cannot label its volume, so its name marks it


def _items(text: str) -> list[str]:
    return [re.sub(r"\s*([=:])\s*", r"\1", item.strip()) for item in text.split(",") if item.strip()]


def parse_labels(text: str) -> dict[str, str]:
    matches = [re.fullmatch(f"({KEY})=({VALUE})", item) for item in _items(text)]
    if not all(matches):
        raise ValueError("write node labels as key=value, with commas between them")
    return {match[1]: match[2] for match in matches if match}


def parse_tolerations(text: str) -> list[dict[str, str]]:
    """Taints as kubectl writes them. Without a value, any value is accepted; without an effect, any effect."""
    tolerations = []
    for item in _items(text):
        match = re.fullmatch(f"({KEY})(?:=({VALUE}))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", item)
        if not match:
            raise ValueError("write taints as key, key=value or key=value:NoSchedule, with commas between them")
        fields = {"key": match[1], "operator": "Equal" if match[2] else "Exists", "value": match[2], "effect": match[3]}
        tolerations.append({name: value for name, value in fields.items() if value})
    return tolerations


@dataclass(frozen=True)
class Placement:
    """`node_selector` must hold, and `preferred` should. `labels` and `annotations` go on the pod itself."""

    resource: str = "nvidia.com/gpu"
    count: int = 0
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[dict[str, str]] = field(default_factory=list)
    preferred: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Any) -> Self:
        """Nodes with an accelerator are tainted with its name, so asking for one also tolerates that."""
        resource, count = settings.accelerator_type, settings.accelerator_count
        spot = parse_labels(settings.spot_label)
        taints = [settings.tolerations, f"{resource}:NoSchedule" if count else ""]
        if settings.spot != "never":
            taints += [settings.spot_label, "preemptible=true" if settings.spot_label == GKE_PREEMPTIBLE else ""]
        return cls(
            resource,
            count,
            parse_labels(settings.node_selector) | (spot if settings.spot == "require" else {}),
            parse_tolerations(",".join(dict.fromkeys(taints))),
            spot if settings.spot == "prefer" else {},
            {"inaccel/fpga": "enabled"} if count and device_kind(resource) == "FPGA" else {},
        )

    @property
    def limits(self) -> dict[str, str]:
        return {self.resource: str(self.count)} if self.count else {}

    @property
    def preferences(self) -> list[dict[str, Any]]:
        return [{"key": key, "operator": "In", "values": [value]} for key, value in self.preferred.items()]

    def require_quantizing(self) -> None:
        if self.count and "GPU" not in str(device_kind(self.resource)):
            raise LabError(f"{self.resource} can be scheduled, but only GPUs and CPUs can quantize.")

    def pod_fields(self) -> dict[str, Any]:
        """The scheduling part of a pod's spec."""
        term = {"weight": 100, "preference": {"matchExpressions": self.preferences}}
        affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
        fields = {
            "nodeSelector": self.node_selector,
            "tolerations": self.tolerations,
            "affinity": self.preferred and affinity,
        }
        return {name: value for name, value in fields.items() if value}


def device_kind(resource: str) -> str | None:
    """What a Kubernetes resource name stands for."""
    patterns = {"NVIDIA GPU": "^nvidia.com/", "AMD GPU": "^amd.com/gpu", "TPU": "tpu", "FPGA": "fpga|xilinx|^intel/"}
    return next((kind for kind, pattern in patterns.items() if re.search(pattern, resource)), None)
