"""What the kit can show that it made: in a bucket, in a project and in a workspace."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shrinklab.cluster import api
from shrinklab.core import checkpoint, kit
from shrinklab.core.errors import LabError
from shrinklab.core.placement import PVC_SUFFIX
from shrinklab.core.workspace import MADE_BY, Record, Workspace
from shrinklab.storage import folders
from shrinklab.storage.connection import INTERNAL, Connection, join

# Where the kit puts a manifest, counted from an attendee's prefix. One any deeper is under someone else's.
OWN_MANIFEST = re.compile(rf"((rejected/)?[^/]+|results/[^/]+/load-test/[^/]+)/{re.escape(folders.MANIFEST)}")
OWN_INTERNAL = re.compile(
    rf"(rejected/|results/[^/]+/load-test/)?{re.escape(INTERNAL)}/(staging/|probe-|whereabouts).*"
)
OWN_VOLUME = re.compile(rf"[0-9a-f-]{{36}}{PVC_SUFFIX}")
RUNNING_KINDS = ("inferenceservices", "experiments", "deployments")
HELPER_KINDS = (
    "servingruntimes",
    "services",
    "configmaps",
    "networkpolicies",
    "secrets",
    "rolebindings",
    "roles",
    "serviceaccounts",
)


@dataclass(frozen=True)
class InBucket:
    """Manifests go last, so that an interrupted reset can still tell whose the rest is."""

    objects: list[str]
    manifests: list[str]
    uploads: list[Record]


def in_bucket(s3: Connection, prefix: str, unfinished: list[Record]) -> InBucket:
    """A copy that an attendee made of a model has the kit's marks, but its manifest names another folder."""
    listed = s3.objects(prefix)
    objects, manifests, switching = [join(prefix, name) for name in listed if OWN_INTERNAL.fullmatch(name)], [], set()
    for name in filter(OWN_MANIFEST.fullmatch, listed):
        within = name.removesuffix(folders.MANIFEST)
        folder, manifest = join(prefix, within.rstrip("/")), None
        with suppress(LabError):
            manifest = folders.read_manifest(s3, folder)
        if manifest and manifest.get("folder") == folder and manifest.get("kind") in ("model", "results"):
            names = {*manifest["files"], *manifest.get("arriving", ())}
            marks = folders.stamps(s3, folder, [file for file in sorted(names) if within + file in listed])
            objects += [join(folder, file) for file, stamp in marks.items() if stamp]
            manifests.append(join(prefix, name))
            switching |= {join(folder, file) for file in manifest.get("arriving", ())}
    start = f"{prefix}/" if prefix else ""
    own = [
        u
        for u in unfinished
        if u["Key"] in switching or (u["Key"].startswith(start) and OWN_INTERNAL.fullmatch(u["Key"][len(start) :]))
    ]
    return InBucket(objects, manifests, own)


def is_finished(pod: Record) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def in_project(cluster: api.Cluster, pods: list[Record], kinds: tuple[str, ...]) -> list[tuple[str, str]]:
    """(kind, name) pairs. Pods come before volumes, which stay Terminating while any pod refers to them."""
    found = [(kind, item["metadata"]["name"]) for kind in kinds for item in cluster.find(kind, api.OURS)]
    found += [("pods", pod["metadata"]["name"]) for pod in pods if api.is_ours(pod) and is_finished(pod)]
    volumes = (volume for pod in pods if not is_finished(pod) for volume in pod["spec"].get("volumes", ()))
    busy = {volume.get("persistentVolumeClaim", {}).get("claimName") for volume in volumes}
    claims = (claim["metadata"]["name"] for claim in cluster.find("persistentvolumeclaims"))
    return found + [
        ("persistentvolumeclaims", name) for name in claims if OWN_VOLUME.fullmatch(name) and name not in busy
    ]


def in_workspace(workspace: Workspace) -> list[Path]:
    """Files by the names that the kit gives them, and its scratch folders. The base model is not among them."""
    patterns = [
        "cache",
        "logs/*.log",
        "settings.yaml",
        "quantization_pipeline.yaml",
        "runs/*.gguf",
        "models/.*.shrinklab-*",
    ]
    patterns += [
        f"records/*/{name}" for name in ("load-test", "tune", "winner.yaml", *(f"{stage}.json" for stage in MADE_BY))
    ]
    notebooks = [path.name for path in kit.NOTEBOOKS.glob("*.ipynb")]
    patterns += [f"runs/{depth}{name}" for depth in ("", "*/") for name in (*notebooks, "seconds.json", "done.json")]
    patterns += ["runs/pipeline", "runs/smoke_check.yaml", "runs/shrinklab-quantization.yaml"]
    found = [path for pattern in patterns for path in sorted(workspace.root.glob(pattern))]
    reports = (workspace.root / "reports" / f"{path.name}.html" for path in workspace.root.glob("records/*"))
    models = [
        file
        for path in workspace.root.glob(f"models/[!.]*/{checkpoint.PROVENANCE}")
        for file in checkpoint.made_files(path.parent)
    ]
    return [path for path in (*reports, *models, *found) if path.exists()]
