"""Scripted stand-ins for what has no package to install. They create real claims and pods, through the real API.

Each follows its original's source only as far as the kit can see it.
"""

import base64
import json
import ssl
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import kfp_server_api
import kubernetes
import servers
from botocore.session import Session

from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift import kube
from shrinklab.openshift.placement import MANAGED, PVC_SUFFIX
from shrinklab.openshift.pods.check import resolve

STOPPED, LOCK = "kubeflow-resource-stopped", "odh-notebook-controller-lock"
READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def until(question, seconds=60):
    deadline = time.monotonic() + seconds
    while not (answer := question()):
        assert time.monotonic() < deadline, "the control plane did not get there"
        time.sleep(0.1)
    return answer


def everywhere(admin, plural):
    group = f"apis/{kube.GROUPS[plural]}" if plural in kube.GROUPS else "api/v1"
    for item in admin._request("GET", f"/{group}/{plural}", None, {})["items"]:
        yield admin.within(item["metadata"]["namespace"]), item["metadata"]["name"], item


@contextmanager
def controllers(admin):
    """Yields their shared state. `loaded` has the keys that each model server's pod found in its bucket."""
    world, stop = SimpleNamespace(loaded={}, reported=set(), errors=[]), threading.Event()

    def loop():
        while not stop.wait(0.2):
            for control in (_provisioner, _kubelet, _kserve, _notebooks):
                try:
                    control(admin, world)
                except (LabError, kubernetes.client.ApiException) as error:  # an object went while it was looked at
                    world.errors.append(error)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield world
    finally:
        stop.set()
        thread.join()


def _provisioner(admin, world):
    for project, name, claim in everywhere(admin, "persistentvolumeclaims"):
        uid, spec = claim["metadata"]["uid"], claim["spec"]
        if uid in world.reported or spec.get("storageClassName") != "gp3":
            continue
        world.reported.add(uid)
        about = {"kind": "PersistentVolumeClaim", "namespace": project.namespace, "name": name, "uid": uid}
        if spec["accessModes"] == ["ReadWriteOnce"]:
            volume = {"capacity": spec["resources"]["requests"], "claimRef": about, "hostPath": {"path": "/none"}}
            volume |= {"accessModes": spec["accessModes"], "storageClassName": "gp3"}
            servers.send(admin, "POST", "/api/v1/persistentvolumes", {"metadata": {"name": uid}, "spec": volume})
        else:
            message = "Volume capabilities MULTI_NODE_MULTI_WRITER not supported"
            event = {"involvedObject": about, "type": "Warning", "reason": "ProvisioningFailed", "message": message}
            servers.plant(project, "Event", uid, **event)


def _kubelet(admin, world):
    """A scheduled pod runs at once. A pipeline's step also ends at once, and a model server first reads its model."""
    for project, name, pod in everywhere(admin, "pods"):
        path, labels = f"/api/v1/namespaces/{project.namespace}/pods/{name}", pod["metadata"].get("labels", {})
        if "deletionTimestamp" in pod["metadata"]:
            servers.send(project, "DELETE", path, {"gracePeriodSeconds": 0})
        elif pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
            status = {"phase": "Succeeded"} if "pipeline/runid" in labels else {"phase": "Running", **READY}
            if "serving.kserve.io/inferenceservice" in labels:
                status = _storage_initializer(project, pod, world) or status | {"podIP": "127.0.0.1"}
            servers.send(project, "PATCH", f"{path}/status", {"status": status})


def _storage_initializer(project, pod, world):
    """Read the connection as KServe does, with nothing tidied. Returns the status of a pod that cannot start."""
    annotations = pod["metadata"]["annotations"]
    storage = json.loads(annotations["storage"])
    try:
        secret = project.secret(annotations.get("serving.kserve.io/storageSecretName", "storage-config"))
        entry = json.loads(secret[storage["key"]])
        keys = {"aws_access_key_id": entry["access_key_id"], "aws_secret_access_key": entry["secret_access_key"]}
        client = Session().create_client("s3", entry["region"], endpoint_url=entry["endpoint_url"], **keys)
        listed = client.list_objects_v2(Bucket=entry["bucket"], Prefix=storage["path"])["Contents"]
        world.loaded[pod["metadata"]["name"]] = {item["Key"]: item["ETag"] for item in listed}
    except Exception as error:
        waiting = {"waiting": {"reason": "CrashLoopBackOff", "message": str(error)}}
        failed = {
            "name": "storage-initializer",
            "state": waiting,
            "ready": False,
            "restartCount": 1,
            "image": "i",
            "imageID": "",
        }
        return {"initContainerStatuses": [failed]}


def _kserve(admin, world):
    """Keep a Deployment for each InferenceService, which is Ready while any of its pods is."""
    for project, name, service in everywhere(admin, "inferenceservices"):
        predictor, labels = service["spec"]["predictor"], {"serving.kserve.io/inferenceservice": name}
        if len(f"{name}-predictor-{project.namespace}") > 63:
            continue
        model = predictor["model"]
        annotations = service["metadata"]["annotations"] | predictor.get("annotations", {})
        container = {
            "name": "kserve-container",
            "image": "vllm",
            "args": model["args"],
            "resources": model["resources"],
        }
        template = {
            "metadata": {"labels": labels, "annotations": annotations | {"storage": json.dumps(model["storage"])}},
            "spec": {"containers": [container], "tolerations": predictor["tolerations"]},
        }
        spec = {"selector": {"matchLabels": labels}, "template": template}
        spec["strategy"] = predictor.get("deploymentStrategy", {"type": "RollingUpdate"})
        owner = {
            "apiVersion": service["apiVersion"],
            "kind": service["kind"],
            "name": name,
            "uid": service["metadata"]["uid"],
        }
        metadata = {"name": f"{name}-predictor", "ownerReferences": [owner]}
        deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
        applied = project._call(
            "PATCH", "deployments", metadata["name"], deployment, fieldManager="kserve", force="true"
        )
        ready = str(bool(applied["status"].get("readyReplicas")))
        address = {"url": f"https://{name}-predictor.{project.namespace}.svc.cluster.local:8443"}
        servers.set_status(
            project, "inferenceservices", name, {"conditions": [{"type": "Ready", "status": ready}], "address": address}
        )


def _notebooks(admin, world):
    """Take the webhook's lock off a new workbench, which starts it."""
    for project, name, notebook in everywhere(admin, "notebooks"):
        if notebook["metadata"]["annotations"].get(STOPPED) == LOCK:
            time.sleep(0.5)  # the original waits for the pull secret, and then removes whatever the annotation says
            path = f"/apis/kubeflow.org/v1/namespaces/{project.namespace}/notebooks/{name}"
            servers.send(project, "PATCH", path, {"metadata": {"annotations": {STOPPED: None}}})


@contextmanager
def notebook_webhook(admin, folder):
    """Replace the stop annotation of each new workbench with a lock."""

    class Webhook(servers.Handler):
        def do_POST(self):
            review = json.loads(self.body())
            patch = json.dumps([{"op": "add", "path": f"/metadata/annotations/{STOPPED}", "value": LOCK}])
            answer = {"uid": review.pop("request")["uid"], "allowed": True, "patchType": "JSONPatch"}
            self.reply(review | {"response": answer | {"patch": base64.b64encode(patch.encode()).decode()}})

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "public.crt", folder / "private.key")
    with servers.serving(Webhook, tls) as url:
        hook = {
            "name": "notebooks.example.com",
            "clientConfig": {"url": url, "caBundle": base64.b64encode((folder / "public.crt").read_bytes()).decode()},
            "rules": [
                {
                    "apiGroups": ["kubeflow.org"],
                    "apiVersions": ["v1"],
                    "resources": ["notebooks"],
                    "operations": ["CREATE"],
                }
            ],
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
        servers.send(admin, "POST", path, {"metadata": {"name": "notebooks"}, "webhooks": [hook]})
        yield


@contextmanager
def pipeline_server(project=None):
    """KFP's API. It parses each request into KFP's own models, and fails on a field that they lack.

    With a project, a run creates its volume and a pod for each step there. Without one, it goes through `states`.
    """
    state = SimpleNamespace(
        pipelines=[], versions=[], runs=[], states=["PENDING", "RUNNING", "SUCCEEDED"], tokens=set()
    )
    client, ended = kfp_server_api.ApiClient(), threading.Event()

    def parsed(body, model):
        value = client.deserialize(SimpleNamespace(data=body), model)
        assert client.sanitize_for_serialization(value) == json.loads(body)
        return value

    class Server(servers.Handler):
        def do_GET(self):
            state.tokens.add(self.headers["Authorization"])
            path = urlsplit(self.path).path.removeprefix("/apis/v2beta1/")
            if path.startswith("runs/"):
                now = state.states[0] if project else state.states.pop(0)
                tasks = [{"display_name": "quantize", "state": now}]
                return self.reply({"run_id": path[5:], "state": now, "run_details": {"task_details": tasks}})
            self.reply({"pipelines": {"pipelines": state.pipelines}, "healthz": {"multi_user": False}}.get(path, {}))

        def do_POST(self):
            address, body = urlsplit(self.path), self.body()
            name = address.path.rsplit("/", 1)[1]
            if name.startswith("upload"):
                assert b"pipelineInfo" in body
                uploaded = {"pipeline_id": "p1", "display_name": parse_qs(address.query)["name"][0]}
                (state.pipelines if name == "upload" else state.versions).append(uploaded)
                return self.reply({"pipeline_id": "p1", "pipeline_version_id": f"v{len(state.versions)}"})
            if name == "experiments":
                return self.reply({"experiment_id": parsed(body, "V2beta1Experiment").display_name})
            if name.endswith(":terminate"):
                state.states = ["CANCELED"]
                return self.reply({})
            state.runs.append(run := parsed(body, "V2beta1Run"))
            if project:
                state.states = ["RUNNING"]
                arguments = (project, f"r{len(state.runs)}", run.runtime_config.parameters, state, ended)
                threading.Thread(target=_argo, args=arguments, daemon=True).start()
            self.reply({"run_id": f"r{len(state.runs)}"})

    with servers.serving(Server) as state.url:
        try:
            yield state
        finally:
            ended.set()


def _argo(project, run_id, parameters, state, ended):
    """Run the steps in turn. As Argo does, keep trying a pod that the quota refuses, and leave finished pods behind."""
    resolved, claim = resolve(Settings.of(**parameters)), f"{uuid.uuid4()}{PVC_SUFFIX}"
    wanted = {"accessModes": resolved["modes"], "storageClassName": resolved["storage"]}
    try:
        servers.plant(
            project,
            "PersistentVolumeClaim",
            claim,
            spec=wanted | {"resources": {"requests": {"storage": resolved["size"]}}},
        )
    except kube.Forbidden:
        state.states = ["FAILED"]
        return
    for step, gpu in (("download", False), ("quantize", True)):
        limits = {resolved["accelerator"]: resolved["count"]} if gpu else {}
        spec = {
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": "i", "resources": {"limits": limits}}],
            "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}],
            "nodeSelector": resolved["selector" if gpu else "volume_selector"],
            "tolerations": resolved["taints"],
        }
        while (pod := project.get("pods", f"{run_id}-{step}")) is None or pod["status"]["phase"] != "Succeeded":
            if ended.wait(0.1) or state.states == ["CANCELED"]:
                return
            if pod is None:
                with suppress(kube.Forbidden):
                    servers.plant(project, "Pod", f"{run_id}-{step}", MANAGED | {"pipeline/runid": run_id}, spec=spec)
    project.delete("persistentvolumeclaims", claim)
    state.states = ["SUCCEEDED"]
