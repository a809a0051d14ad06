"""Finding what the kit made, and can prove that it made: in a bucket and in a project."""

import re
from contextlib import suppress
from dataclasses import dataclass

from shrinklab.errors import LabError
from shrinklab.openshift import kube
from shrinklab.openshift.placement import PVC_SUFFIX
from shrinklab.openshift.waits import claims_of, is_finished
from shrinklab.records import JsonObject
from shrinklab.storage import folders, switch
from shrinklab.storage.connection import INTERNAL, Connection, join

# Where the kit puts a manifest, counted from an attendee's prefix. One any deeper is under someone else's.
OWN_MANIFEST = re.compile(rf"((rejected/)?[^/]+|results/[^/]+/load-test/[^/]+)/{re.escape(folders.MANIFEST)}")
OWN_INTERNAL = re.compile(
    rf"(rejected/|results/[^/]+/load-test/)?{re.escape(INTERNAL)}/"
    r"(staging/[^/]+/[0-9a-f]{64}|leases/[^/]+|(?P<writer>writers/[^/]+/[0-9a-f]{32})|(pods/|probe-|whereabouts).*)"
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
    """The kit's keys and unfinished uploads. Delete manifests last: they prove that the other objects are the kit's."""

    objects: list[str]
    manifests: list[str]
    uploads: list[JsonObject]


def in_bucket(s3: Connection, prefix: str, unfinished: list[JsonObject]) -> InBucket:
    """Find the kit's objects below a prefix. A copy of a model is left out, since its manifest names the original."""
    listed = s3.objects(prefix)
    objects, manifests, switching = [join(prefix, name) for name in listed if OWN_INTERNAL.fullmatch(name)], [], set()
    for name in filter(OWN_MANIFEST.fullmatch, listed):
        within = name.removesuffix(folders.MANIFEST)
        folder, manifest = join(prefix, within.rstrip("/")), None
        with suppress(LabError):
            manifest = folders.read_manifest(s3, folder)
        if manifest and manifest.folder == folder and manifest.kind in ("model", "results"):
            names = {*manifest.files, *manifest.arriving}
            marks = folders.stamps(s3, folder, [file for file in sorted(names) if within + file in listed])
            objects += [join(folder, file) for file, stamp in marks.items() if stamp]
            manifests.append(join(prefix, name))
            switching |= {join(folder, file) for file in manifest.arriving}
    start = f"{prefix}/" if prefix else ""
    own = [
        u
        for u in unfinished
        if u["Key"] in switching or (u["Key"].startswith(start) and OWN_INTERNAL.fullmatch(u["Key"][len(start) :]))
    ]
    for name in listed:
        if (internal := OWN_INTERNAL.fullmatch(name)) and internal["writer"]:
            own += switch.announced(s3, join(prefix, name))
    return InBucket(objects, manifests, list({upload["UploadId"]: upload for upload in own}.values()))


def left_in_bucket(s3: Connection, prefix: str, found: InBucket) -> list[str]:
    """List what else is below a prefix, with the reason for leaving it. A folder that stays whole gets one line."""
    removed = {*found.objects, *found.manifests}
    touched = {key[: slash.start()] for key in removed for slash in re.finditer("/", key)}
    lines: dict[str, str] = {}
    for name in (name for name in s3.objects(prefix) if join(prefix, name) not in removed):
        parents = (join(prefix, name[: slash.start()]) for slash in re.finditer("/", name))
        folder = next((parent for parent in parents if parent not in touched), None)
        place = f"{folder}/" if folder else join(prefix, name)
        lines.setdefault(place, "no manifest of this lab lists it")
        if folder and join(prefix, name) == join(folder, folders.MANIFEST):
            with suppress(LabError):
                if (manifest := folders.read_manifest(s3, folder)) and manifest.folder != folder:
                    lines[place] = f"a copy of {manifest.folder}"
                elif manifest and manifest.kind == "base":
                    lines[place] = "base models stay, so that they need not be sent again"
    return [f"s3://{s3.bucket}/{place}: {reason}" for place, reason in lines.items()]


def in_project(cluster: kube.Cluster, pods: list[JsonObject], kinds: tuple[str, ...]) -> list[tuple[str, str]]:
    """List the kit's objects as (kind, name). Pods come before volumes, which cannot go while a pod refers to them."""
    found = [(kind, item["metadata"]["name"]) for kind in kinds for item in cluster.find(kind, kube.OURS)]
    found += [("pods", pod["metadata"]["name"]) for pod in pods if kube.is_ours(pod) and is_finished(pod)]
    busy = {claim for pod in pods if not is_finished(pod) for claim in claims_of(pod)}
    claims = (claim["metadata"]["name"] for claim in cluster.find("persistentvolumeclaims"))
    return found + [
        ("persistentvolumeclaims", name) for name in claims if OWN_VOLUME.fullmatch(name) and name not in busy
    ]
