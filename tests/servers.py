"""Servers on loopback: a real kube-apiserver, and small scripted ones for what cannot run here."""

import json
import os
import secrets
import subprocess
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift import kserve_manifests, kube
from shrinklab.openshift.placement import MANAGED
from shrinklab.runtime import programs
from shrinklab.storage import minio

CUSTOM_KINDS = (
    "InferenceService",
    "ServingRuntime",
    "Experiment",
    "Trial",
    "Route",
    "Template",
    "Notebook",
    "DataSciencePipelinesApplication",
)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), "Content_Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@contextmanager
def serving(handler, tls=None):
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def self_signed(folder):
    """A certificate for loopback, under the file names that MinIO looks for."""
    folder.mkdir(parents=True, exist_ok=True)
    certificate, key = folder / "public.crt", folder / "private.key"
    options = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "2",
        "-subj",
        "/CN=localhost",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *options, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


@contextmanager
def kubernetes_api(folder, kinds=CUSTOM_KINDS, with_admission=False):
    """Yields two kubeconfig files: an administrator's, and that of a user with no rights.

    Admission of accounts, volumes and quotas needs a controller manager, as in rigs/control_plane.py.
    """
    tools, tokens = programs.install("kubernetes-server", "etcd") / "bin", [secrets.token_hex(12) for _ in range(2)]
    certificate, key = self_signed(folder)
    (folder / "tokens.csv").write_text(f"{tokens[0]},admin,1,system:masters\n{tokens[1]},nobody,2\n")
    store, peer, port = (
        f"http://127.0.0.1:{programs.free_port()}",
        f"http://127.0.0.1:{programs.free_port()}",
        programs.free_port(),
    )
    etcd = f"--listen-client-urls {store} --advertise-client-urls {store} --listen-peer-urls {peer} --unsafe-no-fsync"
    server = (
        f"--etcd-servers {store} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port} "
        f"--tls-cert-file {certificate} --tls-private-key-file {key} --token-auth-file {folder}/tokens.csv "
        f"--service-account-key-file {key} --service-account-signing-key-file {key} "
        "--service-account-issuer https://localhost "
        "--endpoint-reconciler-type none --authorization-mode RBAC --service-cluster-ip-range 10.0.0.0/16 "
        "--disable-admission-plugins TaintNodesByCondition"
    ) + ("" if with_admission else ",ServiceAccount,StorageObjectInUseProtection,ResourceQuota")
    for name, token in zip(("admin", "nobody"), tokens, strict=True):
        config = {
            "clusters": [
                {
                    "name": "c",
                    "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)},
                }
            ],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (folder / name).write_text(json.dumps(config))
    with ExitStack() as stack:
        stack.enter_context(
            programs.running([tools / "etcd", "--data-dir", folder / "etcd", *etcd.split()], folder / "etcd.log")
        )
        process = stack.enter_context(programs.running([tools / "kube-apiserver", *server.split()], folder / "api.log"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUBECONFIG", str(folder / "admin"))
            cluster = kube.Cluster()

        def answers(question):
            with suppress(LabError):
                return bool(question())

        programs.wait_until(
            lambda: answers(lambda: cluster.get("namespaces", "default")), process, folder / "api.log", 120
        )
        for kind in kinds:
            send(cluster, "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", _definition(kind))
        programs.wait_until(lambda: all(cluster.has(f"{kind.lower()}s") for kind in kinds), process, folder / "api.log")
        yield folder / "admin", folder / "nobody"


def _definition(kind):
    """These take any fields, so the tests check fields against each project's own models instead."""
    plural = f"{kind.lower()}s"
    group, version = kube.GROUPS[plural].split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    spec = {"group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": kind}, "versions": versions}
    return {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


def send(cluster, method, path, body):
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    cluster._client.call_api(
        path, method, body=body, header_params={"Content-Type": kind}, auth_settings=["BearerToken"]
    )


def plant(cluster, kind, name, labels=None, **fields):
    """Create an object as someone other than the kit would. Its status is set as a controller would set it."""
    plural = "storageclasses" if kind == "StorageClass" else f"{kind.lower()}s"
    body = {"apiVersion": kube.GROUPS.get(plural, "v1"), "kind": kind, **fields}
    body["metadata"] = {"name": name, "labels": labels or {}, **fields.get("metadata", {})}
    cluster._call("POST", plural, body=body)
    if kind == "Pod" and "status" in fields:
        send(
            cluster, "PATCH", f"/api/v1/namespaces/{cluster.namespace}/pods/{name}/status", {"status": fields["status"]}
        )


def set_status(cluster, plural, name, status):
    send(
        cluster,
        "PATCH",
        f"/apis/{kube.GROUPS[plural]}/namespaces/{cluster.namespace}/{plural}/{name}",
        {"status": status},
    )


POD = {"containers": [{"name": "main", "image": "example"}]}
UNSCHEDULABLE = {
    "conditions": [{"type": "PodScheduled", "status": "False", "message": "0/3 nodes: 3 Insufficient nvidia.com/gpu."}]
}


def put(s3, key):
    s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"theirs")


def fill(project, prefix, s3):
    """What a lab leaves behind, with someone else's things beside it. Returns the names that must survive."""
    settings = Settings.of()
    for manifest in kserve_manifests.manifests("m", "m", "s", settings.serving, settings.placement):
        project.apply(manifest)
    project.apply(kube.manifest("Experiment", "e"))
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    gpu = {
        "nodeName": "n",
        "containers": [{"name": "c", "image": "i", "resources": {"limits": {"nvidia.com/gpu": "1"}}}],
    }
    for name in (f"{uuid.uuid4()}-shrinklab", "my-shrinklab"):
        plant(project, "PersistentVolumeClaim", name, spec=claim)
    plant(project, "Pod", "done", MANAGED, spec=POD, status={"phase": "Succeeded"})
    plant(project, "Pod", "their-done", spec=POD, status={"phase": "Succeeded"})
    plant(project, "Pod", "their-gpu", spec=gpu, status={"phase": "Running"})
    plant(project, "Pod", "waiting", MANAGED, spec=POD, status=UNSCHEDULABLE)
    plant(project, "InferenceService", "their-model")
    for key in (f"{prefix}/.shrinklab/staging/m/{0:064}", f"{prefix}/their-upload"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
    theirs = [f"{prefix}/notes.txt", f"{prefix}/tiny-int8/notes.txt", f"{prefix}-other/tiny-int8/config.json"]
    for key in theirs:
        put(s3, key)
    return theirs


@contextmanager
def minio_of(package, folder):
    """The MinIO of this conda-forge package, whichever one is on PATH."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(programs.install(package) / "bin"), prepend=os.pathsep)
            s3 = stack.enter_context(minio.serve(folder))
        yield s3
