"""The settings for a cluster: where pods run, the pipeline's volume, and how the project is reached."""

import re
from typing import Literal

from pydantic import field_validator

from shrinklab.config.base import Config, setting

KEY = r"(?:[a-z0-9][a-z0-9.-]{0,252}/)?[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
VALUE = r"(?:[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?)?"
RESOURCE = r"^[a-z0-9][a-z0-9.-]*/[A-Za-z0-9][A-Za-z0-9._-]*$"
GKE_SPOT = "cloud.google.com/gke-spot=true"
GKE_PREEMPTIBLE = "cloud.google.com/gke-preemptible=true"


def _items(text: str) -> list[str]:
    return [re.sub(r"\s*([=:])\s*", r"\1", item.strip()) for item in text.split(",") if item.strip()]


def parse_labels(text: str) -> dict[str, str]:
    matches = [re.fullmatch(f"({KEY})=({VALUE})", item) for item in _items(text)]
    if not all(matches):
        raise ValueError("write node labels as key=value, with commas between them")
    return {match[1]: match[2] for match in matches if match}


def parse_tolerations(text: str) -> list[dict[str, str]]:
    """Parse taints as kubectl writes them. Without a value, any value is accepted; without an effect, any effect."""
    tolerations = []
    for item in _items(text):
        match = re.fullmatch(f"({KEY})(?:=({VALUE}))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", item)
        if not match:
            raise ValueError("write taints as key, key=value or key=value:NoSchedule, with commas between them")
        fields = {"key": match[1], "operator": "Equal" if match[2] else "Exists", "value": match[2], "effect": match[3]}
        tolerations.append({name: value for name, value in fields.items() if value})
    return tolerations


class PlacementConfig(Config):
    accelerator_type: str = setting("The Kubernetes resource that pods ask for.", "nvidia.com/gpu", pattern=RESOURCE)
    accelerator_count: int = setting("How many accelerators a pod asks for; 0 runs on the CPU.", ge=0, le=16)
    node_selector: str = setting("Labels that a node must have, as `key=value,key=value`.", "")
    tolerations: str = setting("Taints to accept, as `key=value:Effect` or `key`, with commas.", "")
    spot: Literal["never", "prefer", "require"] = setting("Whether to run on spot nodes.", "never")
    spot_label: str = setting("The label that spot nodes carry, which is also their taint.", GKE_SPOT)

    @field_validator("node_selector", "spot_label")
    @classmethod
    def _labels(cls, text: str) -> str:
        parse_labels(text)
        return text

    @field_validator("tolerations")
    @classmethod
    def _taints(cls, text: str) -> str:
        parse_tolerations(text)
        return text


class VolumeConfig(Config):
    pvc_size: str = setting("The size of the pipeline's volume.", "30Gi", pattern=r"^[1-9]\d*[MGT]i?$")
    storage_class: str = setting("The volume's storage class.", "standard", pattern=r"^[a-z0-9][a-z0-9.-]*$")
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] = setting("The volume's access mode.", "ReadWriteMany")


class ClusterConfig(Config):
    namespace: str = setting("The OpenShift project. Auto: the workbench's.", "", pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")
    pipeline_url: str = setting("The pipeline server's URL. Auto: the project's route.", "", pattern="^https?://")
    image: str = setting("An image made from the kit's Containerfile, so that pods install nothing.", "")
    wheel_url: str = setting(
        "Where pods fetch the kit's wheel: an HTTP(S) URL, or `s3://`. Auto: the kit puts it in your bucket.",
        "",
        pattern="^(https?|s3)://[^@/]+/[^@]+$",
    )
    pip_index_url: str = setting("The package index for pods, with no password.", "", pattern="^https?://[^@]+$")
    minio_image: str = setting(
        "The image of the S3 store that `plan` sets up for a class. It must hold `minio` and `mc`.",
        "quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z",
    )
    openshift_ai: Literal["2.19", "2.20+"] = setting(
        "The cluster's release. For `2.19`, the Secret and the placement are fixed when compiling.", "2.20+"
    )
