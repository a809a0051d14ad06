"""InferenceServices: their manifests, and creating, watching and splitting them."""

import time
from collections.abc import Callable
from typing import Any

from shrinklab.cluster import api, nodes
from shrinklab.core.errors import LabError
from shrinklab.core.placement import Placement
from shrinklab.core.progress import say
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, fingerprint

DASHBOARD = {"opendatahub.io/dashboard": "true"}
VLLM_IMAGE = "docker.io/vllm/vllm-openai:v0.36.0"
TEMPLATE_NAMESPACES = ("redhat-ods-applications", "opendatahub")
POLL_SECONDS = 3.0


def service_name(name: str) -> str:
    """A DNS label with room for KServe's suffixes."""
    plain = api.resource_name(name.replace(".", "-").replace("_", "-"))
    plain = plain if plain[:1].isalpha() else f"m-{plain}"
    return plain if len(plain) <= 30 else f"{plain[:23].rstrip('-')}-{fingerprint(name)[:6]}"


def runtime(name: str, image: str = VLLM_IMAGE) -> Record:
    """vLLM's ServingRuntime, for a cluster that has no template of its own."""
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
    return api.manifest("ServingRuntime", name, DASHBOARD, spec=spec)


def runtime_from_template(cluster: api.Cluster, name: str, resource: str) -> Record:
    """The cluster's own vLLM, whose image suits its drivers."""
    wanted = "vllm-rocm-runtime-template" if resource.startswith("amd") else "vllm-cuda-runtime-template"
    for namespace in TEMPLATE_NAMESPACES:
        try:
            if template := cluster.within(namespace).get("templates", wanted):
                return {**runtime(name), "spec": template["objects"][0]["spec"]}
        except api.Forbidden:
            continue
    say(f"No {wanted} can be read, so the runtime uses {VLLM_IMAGE}. Set serving_image for another.")
    return runtime(name)


def inference_service(name: str, predictor: Record, settings: Settings, placement: Placement) -> Record:
    if settings.min_replicas > settings.max_replicas:
        raise LabError("min_replicas is above max_replicas. Raise max_replicas.")
    notes = {
        "serving.kserve.io/deploymentMode": settings.deployment_mode,
        "security.opendatahub.io/enable-auth": "true",
    }
    replicas = {"minReplicas": settings.min_replicas, "maxReplicas": settings.max_replicas}
    own = {key: value for key, value in (("labels", placement.labels), ("annotations", placement.annotations)) if value}
    spec = {"predictor": {**replicas, **placement.pod_fields(), **own, **predictor}}
    return api.manifest("InferenceService", name, DASHBOARD, notes, spec=spec)


def token_access(name: str) -> list[Record]:
    """With authentication on, a caller needs the right to `get` the InferenceService."""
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
        api.manifest("ServiceAccount", account),
        api.manifest("Role", role["name"], DASHBOARD, rules=[rule]),
        api.manifest(
            "RoleBinding",
            f"{name}-view",
            DASHBOARD,
            roleRef=role,
            subjects=[{"kind": "ServiceAccount", "name": account}],
        ),
        api.manifest("Secret", f"{name}-token", DASHBOARD, owner, type="kubernetes.io/service-account-token"),
    ]


def manifests(name: str, folder: str, secret: str, settings: Settings) -> list[Record]:
    """The runtime first, and the InferenceService last. KServe matches the path as a prefix, hence its slash."""
    placement = Placement.of(settings)
    model = {
        "modelFormat": {"name": "vLLM"},
        "runtime": name,
        "storage": {"key": secret, "path": f"{folder}/"},
        "args": ["--max-model-len=4096"],
        "resources": {
            "requests": {"cpu": "1", "memory": "8Gi"},
            "limits": {"cpu": "4", "memory": "12Gi", **placement.limits},
        },
    }
    service = inference_service(name, {"model": model}, settings, placement)
    return [runtime(name, settings.serving_image or VLLM_IMAGE), *token_access(name), service]


def custom_manifests(name: str, image: str, settings: Settings, int8: bool = False) -> list[Record]:
    """Lesson 07's question-answering server, which needs no GPU."""
    container = {
        "name": "kserve-container",
        "image": image,
        "args": [f"--model_name={name}", *(["--int8"] if int8 else [])],
        "resources": {"requests": {"cpu": "1", "memory": "4Gi"}, "limits": {"cpu": "2", "memory": "4Gi"}},
        "securityContext": {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return [*token_access(name), inference_service(name, {"containers": [container]}, settings, Placement())]


def address(service: Record | None) -> str | None:
    """The URL of a service that is ready."""
    status = (service or {}).get("status", {})
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", ()))
    return (status.get("address", {}).get("url") or status.get("url")) if ready else None


def explain(cluster: api.Cluster, name: str) -> str:
    status = (cluster.get("inferenceservices", name) or {}).get("status", {})
    pods = cluster.find("pods", f"serving.kserve.io/inferenceservice={name}")
    said = [*map(nodes.why_waiting, pods), status.get("modelStatus", {}).get("lastFailureInfo", {}).get("message")]
    said += [condition.get("message") for condition in status.get("conditions", ()) if condition["status"] != "True"]
    usual = (
        "Its pod is pulling the image or loading the model." if pods else "It has no pod. Check the project's quota."
    )
    return " ".join(dict.fromkeys(filter(None, said))) or usual


def wait_for(question: Callable[[], Any], why_not: Callable[[], str], what: str, seconds: float) -> Any:
    deadline, said = time.monotonic() + seconds, ""
    while not (answer := question()):
        if (reason := why_not()) != said:
            say(f"Waiting for {what}. {(said := reason)}")
        if time.monotonic() > deadline:
            raise LabError(f"{what} is not ready after {seconds:.0f} s. {reason}")
        time.sleep(POLL_SECONDS)
    return answer


def shift_traffic(cluster: api.Cluster, name: str, to: str, percent: int) -> Record:
    """Send a share of one service's requests to the model in another folder, as a canary revision."""
    if not 0 <= percent <= 100:
        raise LabError("A share of traffic is from 0 to 100 percent.")
    if (service := cluster.get("inferenceservices", name)) is None:
        raise LabError(f"There is no InferenceService {name}. Deploy it first.")
    notes = service["metadata"]["annotations"]
    if notes["serving.kserve.io/deploymentMode"] != "Serverless":
        raise LabError(
            "KServe splits traffic only in Serverless mode. Set deployment_mode, if the cluster has Knative."
        )
    predictor = service["spec"]["predictor"] | {"canaryTrafficPercent": percent}
    predictor["model"]["storage"]["path"] = f"{to}/"
    return cluster.apply(api.manifest("InferenceService", name, DASHBOARD, notes, spec={"predictor": predictor}))
