"""The pipeline's volume: a storage class and access mode that the cluster has, and room for it in the quota."""

import re
from contextlib import suppress

from shrinklab.config.cluster import VolumeConfig
from shrinklab.errors import LabError
from shrinklab.openshift import kube, waits
from shrinklab.openshift.placement import PVC_SUFFIX
from shrinklab.runtime.progress import say

# A storage class does not list its access modes. Provisioners of shared file systems have ReadWriteMany; disks do not.
SHARED_FILE_SYSTEMS = re.compile("nfs|cephfs|efs|filestore|file.csi|azure-file|gluster|manila|spectrumscale|lustre")
RELEASE_SECONDS = 30


def fitted(cluster: kube.Cluster, config: VolumeConfig) -> dict[str, str]:
    """Return `storage_class` and `access_mode` for this cluster. A value that the user gave is kept."""
    name, shared = config.storage_class, None
    try:
        classes = {item["metadata"]["name"]: item for item in cluster.find("storageclasses")}
        if name not in classes and "storage_class" not in config.model_fields_set:
            mark = "storageclass.kubernetes.io/is-default-class"
            name = next(
                (n for n, c in classes.items() if c["metadata"].get("annotations", {}).get(mark) == "true"), name
            )
        shared = bool(SHARED_FILE_SYSTEMS.search(classes[name]["provisioner"])) if name in classes else None
    except kube.Forbidden:  # then a volume that the project already has shows a pair that works
        with suppress(kube.Forbidden):
            bound = [c["spec"] for c in cluster.find("persistentvolumeclaims") if c["status"].get("phase") == "Bound"]
            usable = [spec for spec in bound if spec.get("storageClassName")]
            if "storage_class" in config.model_fields_set:
                usable = [spec for spec in usable if spec["storageClassName"] == name]
            if usable:
                name, shared = usable[0]["storageClassName"], "ReadWriteMany" in usable[0]["accessModes"]
    keep_mode = shared is None or shared or "access_mode" in config.model_fields_set
    return {"storage_class": name, "access_mode": config.access_mode if keep_mode else "ReadWriteOnce"}


def make_room(cluster: kube.Cluster) -> None:
    """If the quota of claims is spent, delete the finished pods that keep earlier runs' volumes from going."""

    def spent() -> str:
        return waits.spent_quotas(cluster).get("persistentvolumeclaims", "")

    if not spent():
        return
    claims = (claim["metadata"] for claim in cluster.find("persistentvolumeclaims"))
    going = {claim["name"] for claim in claims if claim["name"].endswith(PVC_SUFFIX) and "deletionTimestamp" in claim}
    pods = [
        pod for pod in cluster.find("pods", kube.OURS) if waits.is_finished(pod) and going & set(waits.claims_of(pod))
    ]
    if not pods:
        raise LabError(f"{spent()} The run needs one more. Wait for a run to end, or ask for a larger quota.")
    say(f"{spent()} Deleting {len(pods)} finished pods of earlier runs, which frees their volumes.")
    for pod in pods:
        cluster.delete("pods", pod["metadata"]["name"])
    waits.wait_for(lambda: not spent(), spent, "The quota of volumes", RELEASE_SECONDS)
