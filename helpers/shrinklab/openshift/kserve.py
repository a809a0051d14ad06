"""Creating, watching and removing InferenceServices."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from shrinklab.config.cluster import PlacementConfig
from shrinklab.config.serving import ServingConfig
from shrinklab.errors import LabError
from shrinklab.openshift import capacity, kube, waits
from shrinklab.openshift import kserve_manifests as objects
from shrinklab.openshift.placement import Placement
from shrinklab.records import Digests, JsonObject
from shrinklab.runtime import programs
from shrinklab.runtime.progress import say
from shrinklab.serving import vllm_options
from shrinklab.serving.server import Server
from shrinklab.storage import download_check
from shrinklab.storage.connection import Connection

TEMPLATE_NAMESPACES = ("redhat-ods-applications", "opendatahub")
ENGINE = "vLLM on KServe"


@dataclass(frozen=True)
class StoredModel:
    """A complete model in the bucket."""

    folder: str
    files: Digests
    config: JsonObject  # its config.json
    quantization_type: str | None  # None for a base model


def find_connection(cluster: kube.Cluster, secret_name: str) -> tuple[str, Connection]:
    """Return the name of the Secret that holds the S3 connection, and the connection as the kit itself reads it."""
    for name in kube.secret_names(secret_name):
        if s3 := Connection.from_variables(cluster.secret(name) or {}):
            return name, s3
    raise LabError(f"'{cluster.namespace}' has no connection '{secret_name}'. Create it, or correct secret_name.")


def create(
    cluster: kube.Cluster,
    name: str,
    model: StoredModel,
    secret_name: str,
    config: ServingConfig,
    where: PlacementConfig,
) -> None:
    """Create or update the InferenceService and what it needs. Refuses a model that its vLLM or GPU cannot serve."""
    secret, s3 = find_connection(cluster, secret_name)
    runtime, version = _runtime(cluster, name, config.serving_image, where.accelerator_type)
    capability = capacity.compute_capability(cluster, Placement.of(where))
    if model.quantization_type:
        vllm_options.require_servable(model.quantization_type, capability, version, model.config)
    arguments = vllm_options.options(model.config, where.accelerator_count, capability)
    _, *access, service = objects.manifests(name, model.folder, secret, config, where, arguments, model.files)
    # OpenShift AI names the ConfigMap of the project's own CAs in the entry that it makes for each connection.
    theirs = json.loads((cluster.secret("storage-config") or {}).get(secret, "{}"))
    storage = objects.storage_secret(name, secret, s3, theirs.get("cabundle_configmap"))
    for manifest in (runtime, storage, *access, objects.reading_from(storage, service)):
        cluster.apply(manifest)
    for pod in filter(_refused_its_download, _pods(cluster, name)):
        cluster.delete("pods", pod["metadata"]["name"])  # only a new pod downloads again


def _refused_its_download(pod: JsonObject) -> bool:
    containers = pod.get("status", {}).get("containerStatuses", ())
    ends = (each.get(key, {}).get("terminated", {}) for each in containers for key in ("state", "lastState"))
    return not _is_ready(pod) and any(end.get("exitCode") == download_check.REFUSED for end in ends)


def _runtime(cluster: kube.Cluster, name: str, image: str, resource: str) -> tuple[JsonObject, tuple[int, int] | None]:
    """Return a ServingRuntime, and its vLLM release if known. The cluster's template suits the cluster's drivers."""
    if not image:
        wanted = "vllm-rocm-runtime-template" if resource.startswith("amd") else "vllm-cuda-runtime-template"
        for namespace in TEMPLATE_NAMESPACES:
            with suppress(kube.Forbidden):
                if template := cluster.within(namespace).get("templates", wanted):
                    theirs = template["objects"][0]
                    stated = theirs["metadata"].get("annotations", {}).get("opendatahub.io/runtime-version", "")
                    return {**objects.runtime(name), "spec": objects.checking_first(theirs["spec"])}, _release(stated)
        say(f"No {wanted} can be read, so the runtime uses {objects.VLLM_IMAGE}. Set serving_image for another.")
    image = image or objects.VLLM_IMAGE
    return objects.runtime(name, image), _release(image.rpartition(":")[2])


def _release(version: str) -> tuple[int, int] | None:
    found = re.match(r"v(0)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None


def remove(cluster: kube.Cluster, name: str) -> list[str]:
    """Delete what `create` made, and return the names of what was there."""
    others = [kube.manifest("Secret", objects.storage_secret_name(name)), objects.runtime(name)]
    return cluster.remove([kube.manifest("InferenceService", name), *reversed(objects.token_access(name)), *others])


def _pods(cluster: kube.Cluster, name: str) -> list[JsonObject]:
    pods = cluster.find("pods", f"serving.kserve.io/inferenceservice={name}")
    return [pod for pod in pods if not waits.is_finished(pod)]


def deployed_digest(cluster: kube.Cluster, name: str) -> str | None:
    """Return the digest of the files that the InferenceService was told to serve, if the kit deployed it."""
    predictor = (cluster.get("inferenceservices", name) or {}).get("spec", {}).get("predictor", {})
    return predictor.get("annotations", {}).get(objects.DIGEST)


def _outdated_pods(cluster: kube.Cluster, name: str) -> list[JsonObject]:
    """List the pods that loaded other files than the spec now names. The service stays Ready while they answer."""
    wanted = deployed_digest(cluster, name)
    return [pod for pod in _pods(cluster, name) if pod["metadata"].get("annotations", {}).get(objects.DIGEST) != wanted]


def ready_server(cluster: kube.Cluster, name: str) -> Server | None:
    """Return a client for the InferenceService, if it is ready and serves the files in its spec."""
    service = cluster.get("inferenceservices", name) or {}
    status, predictor = service.get("status", {}), service.get("spec", {}).get("predictor", {})
    if not _is_ready(service) or _outdated_pods(cluster, name):
        return None
    if predictor.get("minReplicas", 1) and not any(map(_is_ready, _pods(cluster, name))):
        return None
    url = status.get("address", {}).get("url") or status.get("url")
    token = url and (cluster.secret(f"{name}-token") or {}).get("token")
    return Server(url, name, ENGINE, token=token, ca_bundle=kube.ca_bundle_for(url)) if url and token else None


def _is_ready(resource: JsonObject) -> bool:
    return any(c["type"] == "Ready" and c["status"] == "True" for c in resource.get("status", {}).get("conditions", ()))


def for_load_test(cluster: kube.Cluster, server: Server) -> Server:
    """Return a client that reaches vLLM itself. The sidecar that checks tokens has a fifth of a core, and saturates.

    That takes one pod, seen from inside the cluster. Otherwise the engine's name says that the sidecar was in the way.
    """
    pods = _pods(cluster, server.model)
    if kube.ACCOUNT.exists() and len(pods) == 1:
        (container,) = (each for each in pods[0]["spec"]["containers"] if each["name"] == "kserve-container")
        port = next((each["containerPort"] for each in container.get("ports", ())), 8080)
        url = f"http://{pods[0]['status'].get('podIP')}:{port}"
        if programs.answers(f"{url}/health"):
            return Server(url, server.model, ENGINE)
    server.engine = f"{ENGINE}, through its token proxy"
    return server


def wait_until_ready(cluster: kube.Cluster, name: str, seconds: float) -> Server:
    return waits.wait_for(lambda: ready_server(cluster, name), lambda: explain(cluster, name), name, seconds)


def explain(cluster: kube.Cluster, name: str) -> str:
    """Say why the InferenceService is not ready."""
    status, pods = (cluster.get("inferenceservices", name) or {}).get("status", {}), _pods(cluster, name)
    said = [*waits.reasons(cluster, pods), status.get("modelStatus", {}).get("lastFailureInfo", {}).get("message")]
    said += [condition.get("message") for condition in status.get("conditions", ()) if condition["status"] != "True"]
    if _outdated_pods(cluster, name):
        said.append("A pod with the earlier weights is being replaced.")
    usual = "Its pod is pulling the image or loading the model." if pods else "It has no pod yet."
    return " ".join(dict.fromkeys(filter(None, said))) or usual


def shift_traffic(cluster: kube.Cluster, name: str, to: StoredModel, percent: int) -> JsonObject:
    """Send a share of one service's requests to another stored model, as a canary revision."""
    if not 0 <= percent <= 100:
        raise LabError("A share of traffic is from 0 to 100 percent.")
    if (service := cluster.get("inferenceservices", name)) is None:
        raise LabError(f"There is no InferenceService {name}. Deploy it first.")
    annotations = service["metadata"]["annotations"]
    if annotations["serving.kserve.io/deploymentMode"] != "Serverless":
        raise LabError(
            "KServe splits traffic only in Serverless mode. Set deployment_mode, if the cluster has Knative."
        )
    predictor = service["spec"]["predictor"] | {"canaryTrafficPercent": percent}
    predictor["model"]["storage"]["path"] = f"{to.folder}/"
    predictor["model"]["env"] = objects.expecting(to.files)
    return cluster.apply(
        kube.manifest("InferenceService", name, objects.DASHBOARD, annotations, spec={"predictor": predictor})
    )
