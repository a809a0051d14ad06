"""`shrinklab.deploy` and `shrinklab.undeploy`."""

import json
from typing import Any

from shrinklab.api.common import begin, report_progress
from shrinklab.api.download import download
from shrinklab.api.serve import ROLES, Role, served_name
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.openshift import kserve, kserve_manifests, kube
from shrinklab.records.storage import Manifest
from shrinklab.runtime import digests
from shrinklab.serving.server import Server
from shrinklab.storage import folders, minio
from shrinklab.storage.connection import Connection, join
from shrinklab.storage.workspace import Workspace


def deploy(
    settings: Settings | None = None, /, *, role: Role = "quantized", timeout: float = 1200, **keywords: Any
) -> Server:
    """Serve the uploaded model, or with `role="base"` the original, as a KServe InferenceService.

    Waits up to `timeout` seconds for it to be ready. It keeps its GPU until `undeploy`.
    """
    settings, _ = begin(settings, keywords)
    cluster = kube.Cluster(settings.cluster.namespace)
    name, model = service_name(settings, role, cluster), stored_model(settings, role)
    kserve.create(cluster, name, model, settings.storage.secret_name, settings.serving, settings.placement)
    report_progress(settings, "serve")
    return kserve.wait_until_ready(cluster, name, timeout)


def undeploy(settings: Settings | None = None, /, **keywords: Any) -> list[str]:
    """Delete the InferenceServices of the model and its base, and return what was deleted. The bucket is untouched."""
    settings, _ = begin(settings, keywords)
    cluster = kube.Cluster(settings.cluster.namespace)
    return [removed for role in ROLES for removed in kserve.remove(cluster, service_name(settings, role, cluster))]


def service_name(settings: Settings, role: Role, cluster: kube.Cluster) -> str:
    return kserve_manifests.service_name(served_name(settings, role), cluster.namespace)


def stored_model(settings: Settings, role: Role) -> kserve.StoredModel:
    """Find the model in the bucket, and check that it is complete. A base model is uploaded first."""
    workspace, folder = Workspace(settings.workspace), join(settings.storage.s3_prefix, served_name(settings, role))
    if Connection.from_variables() is None:
        raise LabError("A cluster cannot read this machine's MinIO. Attach the S3 connection, and upload again.")
    with minio.connect(workspace) as s3:
        if role == "base":
            source = download(settings)
            with workspace.step("Uploading the base model"):
                files = digests.of_folder(source.path, model_folder.model_files(source.path))
                folders.put(s3, source.path, files, folder, Manifest(kind="base", base=source.identity))
        manifest = folders.require_complete(s3, folder)
        config = json.load(s3.client.get_object(Bucket=s3.bucket, Key=join(folder, "config.json"))["Body"])
    scheme = manifest.plan.quantization_type if manifest.plan else None
    return kserve.StoredModel(folder, digests.fingerprint(manifest.digests), config, scheme)
