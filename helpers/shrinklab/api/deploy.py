"""`shrinklab.deploy` and `shrinklab.undeploy`."""

import json
from typing import Any

from shrinklab.api import names, verdicts
from shrinklab.api.common import begin, report_progress
from shrinklab.api.download import download
from shrinklab.api.serve import ROLES, Role, served_name
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.openshift import kserve, kserve_manifests, kube
from shrinklab.runtime import digests
from shrinklab.serving.server import Server
from shrinklab.storage import folders, minio, stored_models, upload
from shrinklab.storage.connection import Connection, join
from shrinklab.storage.workspace import Workspace


def deploy(
    settings: Settings | None = None, /, *, role: Role = "quantized", timeout: float = 1200, **keywords: Any
) -> Server:
    """Serve the uploaded model, or with `role="base"` the original, as a KServe InferenceService.

    Waits up to `timeout` seconds for it to be ready. It keeps its GPU until `undeploy`.
    """
    settings, _ = begin(settings, keywords)
    settings = names.published(settings) if role == "quantized" else settings
    cluster = kube.Cluster(settings.cluster.namespace)
    name, model = service_name(settings, role, cluster), stored_model(settings, role)
    kserve.create(cluster, name, model, settings.storage.secret_name, settings.serving, settings.placement)
    report_progress(settings, "serve")
    return kserve.wait_until_ready(cluster, name, timeout)


def undeploy(settings: Settings | None = None, /, **keywords: Any) -> list[str]:
    """Delete the InferenceServices of the model and its base, and return what was deleted. The bucket is untouched."""
    settings, workspace = begin(settings, keywords)
    cluster, earlier = kube.Cluster(settings.cluster.namespace), []
    try:
        settings = names.published(settings)
        earlier = _format_1_base(settings)
    except LabError:  # a bucket that is down must not keep a GPU busy
        if not workspace.model(settings.output_path).exists():
            raise
    served = dict.fromkeys([*(served_name(settings, role) for role in ROLES), *earlier])
    services = [kserve_manifests.service_name(name, cluster.namespace) for name in served]
    return [removed for service in services for removed in kserve.remove(cluster, service)]


def _format_1_base(settings: Settings) -> list[str]:
    """Return the name that format 1 gave to this base model, if the bucket holds it under that."""
    name, s3 = f"{settings.model.short_name}-base", Connection.from_variables()
    if s3 is None or name == served_name(settings, "base"):
        return []
    with s3.explained():
        held = stored_models.read(s3, join(settings.storage.s3_prefix, name))
    return [name] if held and digests.fingerprint(held.digests) == names.Wanted.of(settings).digest else []


def _upload_base(settings: Settings, s3: Connection, workspace: Workspace) -> str:
    """Store the base model, and return its folder. Other weights from the same address get a folder of their own."""
    source, prefix = download(settings), settings.storage.s3_prefix
    folder = join(prefix, *_format_1_base(settings) or [served_name(settings, "base")])
    if (held := stored_models.read(s3, folder)) and digests.fingerprint(held.digests) != source.digest:
        folder = join(prefix, f"{settings.model.base_name}-{source.digest[:6]}-base")
    files = digests.of_folder(source.path, model_folder.model_files(source.path))
    upload.upload_base(source, files, s3, folder, workspace)
    return folder


def service_name(settings: Settings, role: Role, cluster: kube.Cluster) -> str:
    return kserve_manifests.service_name(served_name(settings, role), cluster.namespace)


def stored_model(settings: Settings, role: Role) -> kserve.StoredModel:
    """Find the model in the bucket, and check that it is complete and has passed. A base model is uploaded first."""
    workspace, folder = Workspace(settings.workspace), join(settings.storage.s3_prefix, served_name(settings, role))
    if Connection.from_variables() is None:
        raise LabError("A cluster cannot read this machine's MinIO. Attach the S3 connection, and upload again.")
    with minio.connect(workspace) as s3:
        if role == "base":
            folder = _upload_base(settings, s3, workspace)
        manifest = folders.require_complete(s3, folder)
        if role == "quantized":
            verdicts.standing(settings, manifest.digests, workspace, s3).verdict.require_pass(settings.output_path)
        config = json.load(s3.client.get_object(Bucket=s3.bucket, Key=join(folder, "config.json"))["Body"])
    scheme = manifest.plan.quantization_type if manifest.plan else None
    return kserve.StoredModel(folder, manifest.digests, config, scheme)
