"""The objects that make a model an InferenceService."""

import inspect
import json
from collections.abc import Sequence

from shrinklab.config.cluster import PlacementConfig
from shrinklab.config.serving import ServingConfig
from shrinklab.errors import LabError
from shrinklab.openshift import kube
from shrinklab.openshift.placement import Placement
from shrinklab.records import Digests, JsonObject
from shrinklab.runtime.digests import fingerprint
from shrinklab.serving import vllm_options
from shrinklab.storage import download_check
from shrinklab.storage.connection import Connection

DASHBOARD = {"opendatahub.io/dashboard": "true"}
VLLM_IMAGE = "docker.io/vllm/vllm-openai:v0.36.0"
MODEL_FOLDER = "/mnt/models"
DIGEST = "shrinklab/files-digest"
# KServe's configuration names the annotation that picks a storage Secret. Its manifests and its chart differ.
STORAGE_SECRET_ANNOTATIONS = ("serving.kserve.io/storageSecretName", "serving.kserve.io/secretName")


def service_name(name: str, namespace: str = "") -> str:
    """Turn a model's name into a DNS label, short enough that KServe's NAME-predictor-NAMESPACE is one too."""
    longest = min(30, 63 - len(f"-predictor-{namespace}"))
    if longest < 8:
        raise LabError(
            f"The project's name '{namespace}' is too long for KServe's host names. Use one of up to 44 letters."
        )
    plain = kube.resource_name(name.replace(".", "-").replace("_", "-"))
    plain = plain if plain[:1].isalpha() else f"m-{plain}"
    return plain if len(plain) <= longest else f"{plain[: longest - 7].rstrip('-')}-{fingerprint(name)[:6]}"


def runtime(name: str, image: str = VLLM_IMAGE) -> JsonObject:
    """Build a ServingRuntime for vLLM, for a cluster that has no template of its own."""
    container = {
        "name": "kserve-container",
        "image": image,
        "command": ["vllm", "serve", MODEL_FOLDER],
        "args": ["--port=8080", "--served-model-name={{.Name}}"],
        "env": [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "vllm"}],
        "ports": [{"containerPort": 8080, "protocol": "TCP"}],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],  # through which the workers of several GPUs talk
    }
    spec = {
        "annotations": {"prometheus.io/port": "8080", "prometheus.io/path": "/metrics"},
        "multiModel": False,
        "supportedModelFormats": [{"name": "vLLM"}],
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}],
    }
    return kube.manifest("ServingRuntime", name, DASHBOARD, spec=checking_first(spec))


def checking_first(spec: JsonObject) -> JsonObject:
    """Return a ServingRuntime's spec with a server that starts only once the downloaded files have been checked.

    An init container could not do that, since KServe adds the one that downloads after any others.
    """

    def wrapped(container: JsonObject) -> JsonObject:
        server = container.get("command") or ["python3", "-m", "vllm.entrypoints.openai.api_server"]
        command = ["python3", "-I", "-c", inspect.getsource(download_check), MODEL_FOLDER, *server]
        return container | {"command": command, "terminationMessagePolicy": "FallbackToLogsOnError"}

    containers = [wrapped(each) if each["name"] == "kserve-container" else each for each in spec["containers"]]
    return spec | {"containers": containers}


def expecting(files: Digests) -> list[JsonObject]:
    """Build the variables that tell the server's container which files it may start on."""
    return [{"name": download_check.VARIABLE, "value": json.dumps(files, sort_keys=True)}]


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


def manifests(
    name: str,
    folder: str,
    secret: str,
    config: ServingConfig,
    where: PlacementConfig,
    arguments: Sequence[str] = (),
    files: Digests | None = None,
) -> list[JsonObject]:
    """Build all that serves a folder of the bucket: the runtime first, and the InferenceService last.

    `arguments` are vLLM's. With `files`, the pod starts on those alone, and new ones change the spec and restart it.
    """
    placement = Placement.of(where)
    model: JsonObject = {
        "modelFormat": {"name": "vLLM"},
        "runtime": name,
        "storage": {"key": secret, "path": f"{folder}/"},  # KServe matches the path as a prefix
        "args": list(arguments or vllm_options.options({}, placement.count, None)),
        "resources": {
            "requests": {"cpu": "1", "memory": "8Gi"},
            "limits": {"cpu": "4", "memory": "12Gi", **placement.limits},
        },
    }
    predictor: JsonObject = {"model": model}
    if files:
        model["env"] = expecting(files)
        predictor["annotations"] = placement.annotations | {DIGEST: fingerprint(files)}
    if config.deployment_mode == "RawDeployment":  # a rolling update would wait for a second GPU
        predictor["deploymentStrategy"] = {"type": "Recreate"}
    service = inference_service(name, predictor, config, placement)
    return [runtime(name, config.serving_image or VLLM_IMAGE), *token_access(name), service]


def storage_secret_name(name: str) -> str:
    return f"{name}-storage"


def storage_secret(name: str, key: str, s3: Connection, ca_config_map: str | None) -> JsonObject:
    """Build a Secret in KServe's own form, with the connection as the kit reads it.

    OpenShift AI's copy of a connection keeps a bare endpoint or a blank bucket, and plain KServe makes no copy.
    """
    entry = {
        "type": "s3",
        "access_key_id": s3.access_key,
        "secret_access_key": s3.secret_key,
        "endpoint_url": s3.endpoint,
        "bucket": s3.bucket,
        "region": s3.region or "us-east-1",
        "cabundle_configmap": ca_config_map,
    }
    text = json.dumps({field: value for field, value in entry.items() if value})
    return kube.manifest("Secret", storage_secret_name(name), stringData={key: text})


def reading_from(storage: JsonObject, service: JsonObject) -> JsonObject:
    """Return the InferenceService, told to take its connection from this storage Secret."""
    chosen = dict.fromkeys(STORAGE_SECRET_ANNOTATIONS, storage["metadata"]["name"])
    return service | {"metadata": service["metadata"] | {"annotations": service["metadata"]["annotations"] | chosen}}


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
