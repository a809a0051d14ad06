"""Locust's master and workers as pods, for more load than one workbench can send."""

from collections.abc import Iterator
from contextlib import contextmanager

from shrinklab.errors import LabError
from shrinklab.loadtest.locust_master import LOCUSTFILE, Master
from shrinklab.openshift import kube, waits
from shrinklab.openshift.placement import MANAGED
from shrinklab.records import JsonObject
from shrinklab.runtime import kit, programs

NAME = "shrinklab-locust"
WEB_PORT, WORKER_PORT = 8089, 5557


def manifests(workers: int) -> list[JsonObject]:
    """Return Locust's objects. Anyone who reaches the master can start a test, so only this project's pods may."""

    def deployment(role: str, replicas: int, *arguments: str) -> JsonObject:
        labels = {"app": NAME, "role": role}
        container = {
            "name": "locust",
            "image": f"docker.io/locustio/locust:{kit.versions('locust')['locust']}",
            "args": ["-f", "/lab/locustfile.py", f"--{role}", *arguments],
            "volumeMounts": [{"name": "lab", "mountPath": "/lab"}],
            "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}},
        }
        annotations = {"prometheus.io/scrape": str(role == "master").lower(), "prometheus.io/port": str(WEB_PORT)}
        pod = {"containers": [container], "volumes": [{"name": "lab", "configMap": {"name": NAME}}]}
        template = {"metadata": {"labels": labels | MANAGED, "annotations": annotations}, "spec": pod}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        return kube.manifest("Deployment", f"{NAME}-{role}", spec=spec)

    ports = [{"name": "web", "port": WEB_PORT}, {"name": "workers", "port": WORKER_PORT}]
    return [
        kube.manifest("ConfigMap", NAME, data={"locustfile.py": LOCUSTFILE.read_text(encoding="utf-8")}),
        kube.manifest(
            "NetworkPolicy",
            NAME,
            spec={"podSelector": {"matchLabels": {"app": NAME}}, "ingress": [{"from": [{"podSelector": {}}]}]},
        ),
        kube.manifest("Service", NAME, spec={"selector": {"app": NAME, "role": "master"}, "ports": ports}),
        deployment("master", 1),
        deployment("worker", workers, f"--master-host={NAME}"),
    ]


def address(namespace: str) -> str:
    return f"http://{NAME}.{namespace}.svc:{WEB_PORT}"


@contextmanager
def running(namespace: str, workers: int) -> Iterator[Master]:
    """Create the pods, and yield their master. The pods stay afterwards, for the next test."""
    cluster = kube.Cluster(namespace)
    if not kube.ACCOUNT.exists():
        raise LabError("Locust's master can be reached only from the project's pods. Run this in a workbench.")
    for manifest in manifests(workers):
        cluster.apply(manifest)

    def why_not() -> str:
        return " ".join(waits.reasons(cluster, cluster.find("pods", f"app={NAME}")))

    url = address(cluster.namespace)
    waits.wait_for(lambda: programs.answers(f"{url}/metrics"), why_not, "Locust", 600)
    yield Master(url, workers)


def remove(namespace: str) -> list[str]:
    """Delete Locust's objects, and return the names of those that were there."""
    return kube.Cluster(namespace).remove(manifests(workers=0))
