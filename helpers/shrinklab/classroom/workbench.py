"""An attendee's workbench, and the Job that creates it stopped.

OpenShift AI starts every new workbench, whatever its manifest says, and a class's worth would take all the GPUs. A stop
annotation in an applied manifest would also stop everyone the next time that it was applied. So a Job creates the
workbench if there is none, waits for OpenShift AI to finish with it, and stops it, once.
"""

import json

from shrinklab.classroom.manifests import class_object
from shrinklab.classroom.roster import Attendee
from shrinklab.config.sources import PREFIX
from shrinklab.openshift import kube
from shrinklab.openshift.kserve_manifests import DASHBOARD
from shrinklab.openshift.placement import Placement
from shrinklab.records import JsonObject

REGISTRY = "image-registry.openshift-image-registry.svc:5000"
IMAGE = "minimal-gpu:2025.1"
HOME = "/opt/app-root/src"
CPUS, MEMORY_GIB = 2, 16
SETUP = "workbench-setup"
SCRIPT = """set -e
annotation() { kubectl get notebook workbench -o "jsonpath={.metadata.annotations.$1}"; }
existing=$(kubectl get notebook workbench --ignore-not-found -o name)
[ -n "$existing" ] || kubectl create -f workbench.json
new=$(annotation shrinklab-new)
[ -n "$new" ] || exit 0
while [ "$(annotation kubeflow-resource-stopped)" = odh-notebook-controller-lock ]; do sleep 0.2; done
now=$(date -u +%Y-%m-%dT%H:%M:%SZ)
kubectl annotate --overwrite notebook workbench "kubeflow-resource-stopped=$now" shrinklab-new-
"""


def manifests(attendee: Attendee, settings: JsonObject, secret_name: str, placement: Placement) -> list[JsonObject]:
    """Build the Job and what it needs. `settings` are flat values, which the workbench gets as variables."""
    namespace, notebook = attendee.namespace, _notebook(attendee, settings, secret_name, placement)
    rule = {"apiGroups": ["kubeflow.org"], "resources": ["notebooks"], "verbs": ["get", "create", "patch"]}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": SETUP}
    container = {
        "name": "setup",
        "image": f"{REGISTRY}/openshift/cli:latest",
        "workingDir": "/setup",
        "command": ["sh", "setup.sh"],
        "volumeMounts": [{"name": "setup", "mountPath": "/setup"}],
    }
    pod = {
        "serviceAccountName": SETUP,
        "restartPolicy": "OnFailure",
        "containers": [container],
        "volumes": [{"name": "setup", "configMap": {"name": SETUP}}],
    }
    return [
        class_object("ServiceAccount", SETUP, namespace),
        class_object("Role", SETUP, namespace, rules=[rule]),
        class_object(
            "RoleBinding", SETUP, namespace, roleRef=role, subjects=[{"kind": "ServiceAccount", "name": SETUP}]
        ),
        class_object("ConfigMap", SETUP, namespace, data={"setup.sh": SCRIPT, "workbench.json": json.dumps(notebook)}),
        class_object("Job", SETUP, namespace, spec={"ttlSecondsAfterFinished": 600, "template": {"spec": pod}}),
    ]


def _notebook(attendee: Attendee, settings: JsonObject, secret_name: str, placement: Placement) -> JsonObject:
    variables = {
        f"{PREFIX}{name.upper()}": value for name, value in (settings | {"s3_prefix": attendee.prefix}).items()
    }
    variables["NOTEBOOK_ARGS"] = (
        "--ServerApp.port=8888 --ServerApp.token='' --ServerApp.password='' "
        f"--ServerApp.base_url=/notebook/{attendee.namespace}/workbench"
    )
    container = {
        "name": "workbench",
        "image": f"{REGISTRY}/redhat-ods-applications/{IMAGE}",
        "workingDir": HOME,
        "env": kube.variables(variables),
        "envFrom": [{"secretRef": {"name": kube.secret_names(secret_name)[0]}}],
        "ports": [{"name": "notebook-port", "containerPort": 8888}],
        "resources": {
            "requests": {"cpu": str(CPUS), "memory": f"{MEMORY_GIB}Gi"},
            "limits": {"cpu": "4", "memory": "24Gi", **placement.limits},
        },
        "volumeMounts": [{"name": "home", "mountPath": HOME}],
    }
    volumes = [{"name": "home", "persistentVolumeClaim": {"claimName": "workbench"}}]
    annotations = {
        "notebooks.opendatahub.io/inject-oauth": "true",  # the login proxy, in OpenShift AI 2
        "notebooks.opendatahub.io/inject-auth": "true",  # and in 3
        "notebooks.opendatahub.io/last-image-selection": IMAGE,  # by which the dashboard knows the image
        "shrinklab-new": "true",  # until the Job has stopped it
    }
    spec = {"template": {"spec": {"containers": [container], "volumes": volumes, **placement.pod_fields()}}}
    labels = DASHBOARD | {"app": "workbench"}
    return class_object("Notebook", "workbench", attendee.namespace, labels, annotations, spec=spec)
