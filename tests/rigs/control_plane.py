"""A Kubernetes control plane on loopback, set up as an attendee finds OpenShift AI.

kube-apiserver, the controller manager and the scheduler are real. There are two nodes with one GPU each, one storage
class that has only ReadWriteOnce, and no Katib. stand_ins.py plays the kubelet, the provisioner and the operators.
"""

import json
import uuid
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import servers
from rigs import stand_ins

from shrinklab.openshift import kube
from shrinklab.runtime import programs

KINDS = [kind for kind in servers.CUSTOM_KINDS if kind not in ("Experiment", "Trial")]
CONTROLLERS = (
    "clusterrole-aggregation,serviceaccount,serviceaccount-token,resourcequota,pvc-protection,"
    "persistentvolume-binder,deployment,replicaset,job,garbagecollector"
)
RBAC = "/apis/rbac.authorization.k8s.io/v1"
ATTENDEE = "nobody"  # who has no right until a project's RoleBinding gives one


def role_ref(name):
    return {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name}


@contextmanager
def running(folder):
    with ExitStack() as stack:
        admin_file, attendee_file = stack.enter_context(servers.kubernetes_api(folder, KINDS, with_admission=True))
        tools = programs.install("kubernetes-server", "etcd") / "bin"
        common = ["--kubeconfig", admin_file, "--secure-port=0", "--leader-elect=false"]
        keys = [f"--service-account-private-key-file={folder}/private.key", f"--root-ca-file={folder}/public.crt"]
        manager = [tools / "kube-controller-manager", *common, *keys, f"--controllers={CONTROLLERS}"]
        manager += ["--pvclaimbinder-sync-period=1s", "--kube-api-qps=200", f"--flex-volume-plugin-dir={folder}"]
        process = stack.enter_context(programs.running(manager, folder / "manager.log"))
        stack.enter_context(programs.running([tools / "kube-scheduler", *common], folder / "scheduler.log"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUBECONFIG", str(admin_file))
            admin = kube.Cluster()
        _install(admin)
        programs.wait_until(lambda: admin.get("serviceaccounts", "default"), process, folder / "manager.log")
        stack.enter_context(stand_ins.notebook_webhook(admin, folder))
        world = stack.enter_context(stand_ins.controllers(admin))
        yield SimpleNamespace(
            admin=admin, admin_file=admin_file, attendee_file=attendee_file, world=world, folder=folder
        )


def _install(admin):
    for name in ("gpu-1", "gpu-2"):
        labels = {
            "nvidia.com/gpu.present": "true",
            "nvidia.com/gpu.compute.major": "8",
            "nvidia.com/gpu.compute.minor": "9",
        }
        room = {"cpu": "64", "memory": "256Gi", "pods": "100", "nvidia.com/gpu": "1"}
        taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]
        servers.plant(
            admin, "Node", name, labels, spec={"taints": taints}, status={"capacity": room, "allocatable": room}
        )
    room = {"cpu": "64", "memory": "256Gi", "pods": "100"}
    servers.plant(admin, "Node", "cpu-1", status={"capacity": room, "allocatable": room})
    default = {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    servers.plant(admin, "StorageClass", "gp3", metadata=default, provisioner="ebs.csi.aws.com")
    # As OpenShift AI does, let a project's admin use its kinds, and let everyone list storage classes.
    plurals = [kube.plural_of(kind) for kind in KINDS]
    rules = [{"apiGroups": [kube.GROUPS[p].split("/")[0]], "resources": [p], "verbs": ["*"]} for p in plurals]
    aggregated = {"name": "openshift-ai", "labels": {"rbac.authorization.k8s.io/aggregate-to-admin": "true"}}
    servers.send(admin, "POST", f"{RBAC}/clusterroles", {"metadata": aggregated, "rules": rules})
    rules = [{"apiGroups": ["storage.k8s.io"], "resources": ["storageclasses"], "verbs": ["get", "list"]}]
    servers.send(admin, "POST", f"{RBAC}/clusterroles", {"metadata": {"name": "basic-user"}, "rules": rules})
    everyone = [{"kind": "Group", "name": "system:authenticated"}]
    binding = {"metadata": {"name": "basic-users"}, "roleRef": role_ref("basic-user"), "subjects": everyone}
    servers.send(admin, "POST", f"{RBAC}/clusterrolebindings", binding)


def new_project(plane, connection):
    """Create a project with an S3 connection, whose admin is the attendee. Returns a cluster admin's client."""
    project = plane.admin.within(f"lab-{uuid.uuid4().hex[:8]}")
    servers.plant(project, "Namespace", project.namespace)
    subjects = [{"kind": "User", "name": ATTENDEE}, {"kind": "ServiceAccount", "name": "default"}]
    servers.plant(project, "RoleBinding", "attendee", roleRef=role_ref("admin"), subjects=subjects)
    servers.plant(project, "Secret", "minio-models", stringData=connection)
    stand_ins.until(lambda: project.get("serviceaccounts", "default"))
    return project


def set_quota(project, **hard):
    limits = {name.replace("gpus", "requests.nvidia.com/gpu"): str(count) for name, count in hard.items()}
    servers.plant(project, "ResourceQuota", "lab", spec={"hard": limits})
    stand_ins.until(lambda: project.get("resourcequotas", "lab")["status"].get("used", {}).keys() == limits.keys())


def hold_gpu(project, name):
    """Start a pod that takes a GPU, as a workbench does."""
    container = {"name": "c", "image": "i", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    spec = {"containers": [container], "tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0}
    servers.plant(project, "Pod", name, spec=spec)
    stand_ins.until(lambda: project.get("pods", name)["spec"].get("nodeName"))


def clear(project):
    """Give the nodes' GPUs back. Namespaces are never deleted here."""
    for kind in ("inferenceservices", "deployments", "jobs", "pods"):
        for item in project.find(kind):
            project.delete(kind, item["metadata"]["name"])


def token_of(kubeconfig):
    return json.loads(kubeconfig.read_text())["users"][0]["user"]["token"]
