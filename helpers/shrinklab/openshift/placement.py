"""Where a pod should run. One type serves pipeline steps, InferenceServices and Katib trials."""

import re
from dataclasses import dataclass, field
from typing import Any, Self

from shrinklab.config.cluster import GKE_PREEMPTIBLE, PlacementConfig, parse_labels, parse_tolerations
from shrinklab.errors import LabError

# Everything that the kit creates in a cluster carries this label, and `reset` removes nothing without it.
MANAGED = {"app.kubernetes.io/managed-by": "shrinklab"}
PVC_SUFFIX = "-shrinklab"  # a pipeline cannot label its volume, so its name marks it


@dataclass(frozen=True)
class Placement:
    """A pod's accelerators and the nodes that it may run on.

    A node must have the labels in `node_selector`, and is favoured if it has those in `preferred`. `labels` and
    `annotations` go on the pod itself.
    """

    resource: str = "nvidia.com/gpu"
    count: int = 0
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[dict[str, str]] = field(default_factory=list)
    preferred: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, config: PlacementConfig) -> Self:
        """Build a placement from settings. Asking for an accelerator also tolerates the taint that bears its name."""
        resource, count = config.accelerator_type, config.accelerator_count
        spot = parse_labels(config.spot_label)
        taints = [config.tolerations, f"{resource}:NoSchedule" if count else ""]
        if config.spot != "never":
            taints += [config.spot_label, "preemptible=true" if config.spot_label == GKE_PREEMPTIBLE else ""]
        return cls(
            resource,
            count,
            parse_labels(config.node_selector) | (spot if config.spot == "require" else {}),
            parse_tolerations(",".join(dict.fromkeys(taints))),
            spot if config.spot == "prefer" else {},
            {"inaccel/fpga": "enabled"} if count and device_kind(resource) == "FPGA" else {},
        )

    @property
    def limits(self) -> dict[str, str]:
        return {self.resource: str(self.count)} if self.count else {}

    @property
    def preferences(self) -> list[dict[str, Any]]:
        return [{"key": key, "operator": "In", "values": [value]} for key, value in self.preferred.items()]

    def require_able_to_quantize(self) -> None:
        if self.count and "GPU" not in str(device_kind(self.resource)):
            raise LabError(f"{self.resource} can be scheduled, but only GPUs and CPUs can quantize.")

    def pod_fields(self) -> dict[str, Any]:
        """Return the scheduling part of a pod's spec."""
        term = {"weight": 100, "preference": {"matchExpressions": self.preferences}}
        affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
        fields = {
            "nodeSelector": self.node_selector,
            "tolerations": self.tolerations,
            "affinity": self.preferred and affinity,
        }
        return {name: value for name, value in fields.items() if value}


def device_kind(resource: str) -> str | None:
    """Name the kind of device that a Kubernetes resource stands for, if it is one that the kit knows."""
    patterns = {"NVIDIA GPU": "^nvidia.com/", "AMD GPU": "^amd.com/gpu", "TPU": "tpu", "FPGA": "fpga|xilinx|^intel/"}
    return next((kind for kind, pattern in patterns.items() if re.search(pattern, resource)), None)
