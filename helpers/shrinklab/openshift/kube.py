"""The Kubernetes API, in plain dictionaries, with errors that say what to do."""

import base64
import copy
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import kubernetes
import urllib3
import yaml

from shrinklab.errors import LabError
from shrinklab.openshift.bootstrap import ACCOUNT as ACCOUNT
from shrinklab.openshift.bootstrap import resource_name as resource_name
from shrinklab.openshift.bootstrap import secret_names as secret_names
from shrinklab.openshift.placement import MANAGED
from shrinklab.records import JsonObject
from shrinklab.runtime.progress import say
from shrinklab.storage.connection import ca_bundle_from

GROUPS = {
    "deployments": "apps/v1",
    "jobs": "batch/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "storageclasses": "storage.k8s.io/v1",
    "roles": "rbac.authorization.k8s.io/v1",
    "rolebindings": "rbac.authorization.k8s.io/v1",
    "routes": "route.openshift.io/v1",
    "templates": "template.openshift.io/v1",
    "inferenceservices": "serving.kserve.io/v1beta1",
    "servingruntimes": "serving.kserve.io/v1alpha1",
    "experiments": "kubeflow.org/v1beta1",
    "trials": "kubeflow.org/v1beta1",
    "notebooks": "kubeflow.org/v1",
    "datasciencepipelinesapplications": "datasciencepipelinesapplications.opendatahub.io/v1",
}
CLUSTER_WIDE = ("nodes", "namespaces", "storageclasses")
OURS = ",".join(f"{key}={value}" for key, value in MANAGED.items())


class Forbidden(LabError):
    """The cluster does not allow this user to do that."""


def available() -> bool:
    """Tell whether there are credentials for a cluster."""
    return _kubeconfig().exists() or (ACCOUNT / "token").exists()


def _kubeconfig() -> Path:
    return Path(os.path.expanduser(os.environ.get("KUBECONFIG", "~/.kube/config").split(os.pathsep)[0]))


class Cluster:
    """The cluster that `oc login` chose, or else the one that this pod runs in."""

    def __init__(self, namespace: str = "") -> None:
        self.config = kubernetes.client.Configuration()
        self.config.connection_pool_maxsize, self.config.retries = 32, 1
        try:
            if _kubeconfig().exists():
                kubernetes.config.load_kube_config(str(_kubeconfig()), client_configuration=self.config)
                own = kubernetes.config.list_kube_config_contexts(str(_kubeconfig()))[1]["context"].get("namespace")
            else:
                kubernetes.config.load_incluster_config(self.config)
                own = (ACCOUNT / "namespace").read_text(encoding="utf-8").strip()
        except kubernetes.config.ConfigException:
            raise LabError("There is no cluster to talk to. Run this in a workbench, or `oc login` first.") from None
        self.namespace = namespace or own or "default"
        # `oc login` may write no CA, and the client would then trust only its own bundle, not the workbench's.
        self.config.ssl_ca_cert = self.config.ssl_ca_cert or ca_bundle_from(os.environ)
        self._client = kubernetes.client.ApiClient(self.config)

    @property
    def token(self) -> str:
        return str(self.config.get_api_key_with_prefix("authorization") or "").partition(" ")[2]

    def _call(self, method: str, plural: str, name: str = "", body: Any = None, **query: str) -> JsonObject | None:
        """Send one request. Returns None if the object, or its kind, does not exist."""
        group = f"apis/{GROUPS[plural]}" if plural in GROUPS else "api/v1"
        scope = "" if plural in CLUSTER_WIDE else f"/namespaces/{self.namespace}"
        try:
            return self._request(method, f"/{group}{scope}/{plural}/{name}".rstrip("/"), body, query)
        except Forbidden:
            # Kubernetes authorizes before it routes, so a kind that the cluster lacks is refused, not reported missing.
            offered = (self._request("GET", f"/{group}", None, {}) or {}).get("resources", ())
            if any(resource["name"] == plural for resource in offered):
                raise
            return None

    def _request(self, method: str, path: str, body: Any, query: dict[str, str]) -> JsonObject | None:
        kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        try:
            response = self._client.call_api(
                path,
                method,
                query_params=list(query.items()),
                header_params={"Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _return_http_data_only=True,
                _request_timeout=30,
            )
            return json.loads(response.data)
        except kubernetes.client.ApiException as error:
            if error.status == 404:
                return None
            if error.status == 0:  # the client's way to report a failure of TLS
                raise self._unreachable() from error
            reason = (
                json.loads(error.body).get("message") if str(error.body).lstrip("b'").startswith("{") else error.reason
            )
            if error.status in (401, 403):
                raise Forbidden(
                    f"The cluster refuses: {reason}. `oc login` as a user who may, or ask for the right."
                ) from None
            raise LabError(f"The cluster refuses {path.split('/namespaces/')[-1]}: {reason}") from None
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable() from error

    def _unreachable(self) -> LabError:
        return LabError(
            f"Cannot reach the cluster at {self.config.host}. Check the network, or `oc login`. "
            "If its certificate is from a private CA, point SSL_CERT_FILE at that CA's file."
        )

    def within(self, namespace: str) -> "Cluster":
        """Return a client for another project, which shares this one's connections."""
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def get(self, plural: str, name: str) -> JsonObject | None:
        return self._call("GET", plural, name)

    def has(self, plural: str) -> bool:
        return self._call("GET", plural, limit="1") is not None

    def find(self, plural: str, labels: str = "", fields: str = "") -> list[JsonObject]:
        return (self._call("GET", plural, labelSelector=labels, fieldSelector=fields) or {}).get("items", [])

    def apply(self, manifest: JsonObject) -> JsonObject:
        """Create or update. An object of that name that the kit did not make is left alone."""
        plural, name = plural_of(manifest["kind"]), manifest["metadata"]["name"]
        if (existing := self.get(plural, name)) and not is_ours(existing):
            raise LabError(f"The {manifest['kind']} {name} exists, and shrinklab did not make it. Choose another name.")
        applied = self._call(
            "PATCH", plural, name, manifest, fieldManager="shrinklab", force="true", fieldValidation="Strict"
        )
        if applied is None:
            raise LabError(f"The cluster has no {plural}, or no project '{self.namespace}'. Ask its administrator.")
        return applied

    def delete(self, plural: str, name: str) -> bool:
        return self._call("DELETE", plural, name, {"propagationPolicy": "Background"}) is not None

    def remove(self, manifests: Iterable[JsonObject]) -> list[str]:
        """Delete those of these objects that exist and are the kit's."""
        names = [(plural_of(each["kind"]), each["metadata"]["name"]) for each in manifests]
        ours = [(plural, name) for plural, name in names if (found := self.get(plural, name)) and is_ours(found)]
        return [f"{plural}/{name}" for plural, name in ours if self.delete(plural, name)]

    def secret(self, name: str) -> dict[str, str] | None:
        found = self.get("secrets", name)
        return found and {key: base64.b64decode(value).decode() for key, value in found.get("data", {}).items()}


def offers_kind(namespace: str, plural: str) -> bool:
    """Tell whether there is a cluster, it knows this kind, and we may list it. Prints why, if it would not answer."""
    try:
        return available() and Cluster(namespace).has(plural)
    except LabError as error:
        say(f"Not using the cluster. {error}")
        return False


def ca_bundle_for(url: str) -> str | bool:
    """Return the CA file for a service inside the cluster, which OpenShift signs itself, and True for any other URL."""
    internal = str(urlsplit(url).hostname).removesuffix(".cluster.local").endswith(".svc")
    return str(ACCOUNT / "service-ca.crt") if internal and (ACCOUNT / "service-ca.crt").exists() else True


def plural_of(kind: str) -> str:
    return re.sub("ss$", "sse", re.sub("y$", "ie", kind.lower())) + "s"


def manifest(
    kind: str, name: str, labels: Mapping[str, str] = {}, annotations: Mapping[str, str] = {}, **fields: Any
) -> JsonObject:
    """Build an object that carries the kit's label."""
    metadata = {"name": name, "labels": {**MANAGED, **labels}} | (
        {"annotations": dict(annotations)} if annotations else {}
    )
    return {"apiVersion": GROUPS.get(plural_of(kind), "v1"), "kind": kind, "metadata": metadata, **fields}


def variables(values: Mapping[str, object]) -> list[JsonObject]:
    """Build a container's `env`. Kubernetes would expand $(NAME) in a value, so each dollar sign is doubled."""
    return [{"name": name, "value": str(value).replace("$", "$$")} for name, value in values.items()]


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that Go's parser, unlike Python's, reads as a number or a boolean: 1e3, 08, 0o7, y."""


_NOT_TEXT_IN_GO = r"([-+]?((\.[\d_]+|\d[\d_]*(\.[\d_]*)?)([eE][-+]?[\d_]+)?|0[xXoObB][\da-fA-F_]+)|[yYnN])$"
_Dumper.add_implicit_resolver("!not-text", re.compile(_NOT_TEXT_IN_GO), None)


def as_yaml(manifests: Iterable[JsonObject]) -> str:
    without_aliases = json.loads(json.dumps(list(manifests)))
    return yaml.dump_all(without_aliases, Dumper=_Dumper, sort_keys=False, width=120)


def is_ours(resource: JsonObject) -> bool:
    return MANAGED.items() <= resource["metadata"].get("labels", {}).items()
