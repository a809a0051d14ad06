"""InferenceServices: their manifests, and creating, watching and splitting them."""

import time
from collections.abc import Callable
from typing import Any

from shrinklab.config.cluster import PlacementConfig
from shrinklab.config.serving import ServingConfig
from shrinklab.errors import LabError
from shrinklab.openshift import kube, nodes
from shrinklab.openshift.placement import Placement
from shrinklab.records import JsonObject
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import say
from shrinklab.serving.server import Server

DASHBOARD = {"opendatahub.io/dashboard": "true"}
VLLM_IMAGE = "docker.io/vllm/vllm-openai:v0.36.0"
TEMPLATE_NAMESPACES = ("redhat-ods-applications", "opendatahub")
POLL_SECONDS = 3.0


def service_name(name: str) -> str:
    """Turn a model's name into a DNS label with room for KServe's suffixes."""
    plain = kube.resource_name(name.replace(".", "-").replace("_", "-"))
    plain = plain if plain[:1].isalpha() else f"m-{plain}"
    return plain if len(plain) <= 30 else f"{plain[:23].rstrip('-')}-{fingerprint(name)[:6]}"


def runtime(name: str, image: str = VLLM_IMAGE) -> JsonObject:
    """Build a ServingRuntime for vLLM, for a cluster that has no template of its own."""
    container = {
        "name": "kserve-container",
        "image": image,
        "command": ["vllm", "serve", "/mnt/models"],
        "args": ["--port=8080", "--served-model-name={{.Name}}"],
        "env": [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "vllm"}],
        "ports": [{"containerPort": 8080, "protocol": "TCP"}],
    }
    spec = {
        "annotations": {"prometheus.io/port": "8080", "prometheus.io/path": "/metrics"},
        "multiModel": False,
        "supportedModelFormats": [{"name": "vLLM"}],
        "containers": [container],
    }
    return kube.manifest("ServingRuntime", name, DASHBOARD, spec=spec)


def runtime_from_template(cluster: kube.Cluster, name: str, resource: str) -> JsonObject:
    """Build a ServingRuntime from the cluster's own vLLM template, whose image suits its drivers."""
    wanted = "vllm-rocm-runtime-template" if resource.startswith("amd") else "vllm-cuda-runtime-template"
    for namespace in TEMPLATE_NAMESPACES:
        try:
            if template := cluster.within(namespace).get("templates", wanted):
                return {**runtime(name), "spec": template["objects"][0]["spec"]}
        except kube.Forbidden:
            continue
    say(f"No {wanted} can be read, so the runtime uses {VLLM_IMAGE}. Set serving_image for another.")
    return runtime(name)


def inference_service(name: str, predictor: JsonObject, config: ServingConfig, placement: Placement) -> JsonObject:
    if config.min_replicas > config.max_replicas:
        raise LabError("min_replicas is above max_replicas. Raise max_replicas.")
    annotations = {
        "serving.kserve.io/deploymentMode": config.deployment_mode,
        "security.opendatahub.io/enable-auth": "true",
    }
    replicas = {"minReplicas": config.min_replicas, "maxReplicas": config.max_replicas}
    own = {key: value for key, value in (("labels", placement.labels), ("annotations", placement.annotations)) if value}
    spec = {"predictor": {**replicas, **placement.pod_fields(), **own, **predictor}}
    return kube.manifest("InferenceService", name, DASHBOARD, annotations, spec=spec)


def token_access(name: str) -> list[JsonObject]:
    """Build an account and a token for callers, who need the right to `get` the InferenceService."""
    account = f"{name}-sa"
    rule = {
        "apiGroups": ["serving.kserve.io"],
        "resources": ["inferenceservices"],
        "resourceNames": [name],
        "verbs": ["get"],
    }
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": f"{name}-view-role"}
    owner = {"kubernetes.io/service-account.name": account}
    return [
        kube.manifest("ServiceAccount", account),
        kube.manifest("Role", role["name"], DASHBOARD, rules=[rule]),
        kube.manifest(
            "RoleBinding",
            f"{name}-view",
            DASHBOARD,
            roleRef=role,
            subjects=[{"kind": "ServiceAccount", "name": account}],
        ),
        kube.manifest("Secret", f"{name}-token", DASHBOARD, owner, type="kubernetes.io/service-account-token"),
    ]


def manifests(name: str, folder: str, secret: str, config: ServingConfig, where: PlacementConfig) -> list[JsonObject]:
    """Build all that serves a folder of the bucket: the runtime first, and the InferenceService last."""
    placement = Placement.of(where)
    model = {
        "modelFormat": {"name": "vLLM"},
        "runtime": name,
        "storage": {"key": secret, "path": f"{folder}/"},  # KServe matches the path as a prefix
        "args": ["--max-model-len=4096"],
        "resources": {
            "requests": {"cpu": "1", "memory": "8Gi"},
            "limits": {"cpu": "4", "memory": "12Gi", **placement.limits},
        },
    }
    service = inference_service(name, {"model": model}, config, placement)
    return [runtime(name, config.serving_image or VLLM_IMAGE), *token_access(name), service]


def custom_manifests(name: str, image: str, config: ServingConfig, int8: bool = False) -> list[JsonObject]:
    """Build all that deploys lesson 07's question-answering server, which needs no GPU."""
    container = {
        "name": "kserve-container",
        "image": image,
        "args": [f"--model_name={name}", *(["--int8"] if int8 else [])],
        "resources": {"requests": {"cpu": "1", "memory": "4Gi"}, "limits": {"cpu": "2", "memory": "4Gi"}},
        "securityContext": {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return [*token_access(name), inference_service(name, {"containers": [container]}, config, Placement())]


def find_connection(cluster: kube.Cluster, secret_name: str) -> str:
    """Return the name of the Secret that holds the S3 connection."""
    for name in kube.secret_names(secret_name):
        if cluster.get("secrets", name):
            return name
    raise LabError(f"'{cluster.namespace}' has no connection '{secret_name}'. Create it, or correct secret_name.")


def create(
    cluster: kube.Cluster, name: str, folder: str, secret: str, config: ServingConfig, where: PlacementConfig
) -> None:
    """Create or update the InferenceService and what it needs."""
    serving_runtime, *rest = manifests(name, folder, secret, config, where)
    if not config.serving_image:
        serving_runtime = runtime_from_template(cluster, name, where.accelerator_type)
    for manifest in (serving_runtime, *rest):
        cluster.apply(manifest)


def remove(cluster: kube.Cluster, name: str) -> list[str]:
    """Delete what `create` made, and return the names of what was there."""
    return cluster.remove(reversed([runtime(name), *token_access(name), kube.manifest("InferenceService", name)]))


def ready_server(cluster: kube.Cluster, name: str) -> Server | None:
    """Return a client for the InferenceService, if it is ready."""
    status = (cluster.get("inferenceservices", name) or {}).get("status", {})
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", ()))
    url = ready and (status.get("address", {}).get("url") or status.get("url"))
    token = url and (cluster.secret(f"{name}-token") or {}).get("token")
    return (
        Server(url, name, "vLLM on KServe", token=token, ca_bundle=kube.ca_bundle_for(url)) if url and token else None
    )


def wait_until_ready(cluster: kube.Cluster, name: str, seconds: float) -> Server:
    return wait_for(lambda: ready_server(cluster, name), lambda: explain(cluster, name), name, seconds)


def explain(cluster: kube.Cluster, name: str) -> str:
    """Say why the InferenceService is not ready."""
    status = (cluster.get("inferenceservices", name) or {}).get("status", {})
    pods = cluster.find("pods", f"serving.kserve.io/inferenceservice={name}")
    said = [*map(nodes.why_waiting, pods), status.get("modelStatus", {}).get("lastFailureInfo", {}).get("message")]
    said += [condition.get("message") for condition in status.get("conditions", ()) if condition["status"] != "True"]
    usual = (
        "Its pod is pulling the image or loading the model." if pods else "It has no pod. Check the project's quota."
    )
    return " ".join(dict.fromkeys(filter(None, said))) or usual


def wait_for(question: Callable[[], Any], why_not: Callable[[], str], what: str, seconds: float) -> Any:
    """Poll `question` until it gives an answer, and print each new reason for the wait."""
    deadline, said = time.monotonic() + seconds, ""
    while not (answer := question()):
        if (reason := why_not()) != said:
            say(f"Waiting for {what}. {(said := reason)}")
        if time.monotonic() > deadline:
            raise LabError(f"{what} is not ready after {seconds:.0f} s. {reason}")
        time.sleep(POLL_SECONDS)
    return answer


def shift_traffic(cluster: kube.Cluster, name: str, to: str, percent: int) -> JsonObject:
    """Send a share of one service's requests to the model in another folder, as a canary revision."""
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
    predictor["model"]["storage"]["path"] = f"{to}/"
    return cluster.apply(kube.manifest("InferenceService", name, DASHBOARD, annotations, spec={"predictor": predictor}))
