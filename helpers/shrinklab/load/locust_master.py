"""A Locust master to send plans to: in child processes here, or in pods. Importing Locust would hang a kernel."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shrinklab.cluster import api, nodes
from shrinklab.core import kit, programs
from shrinklab.core.errors import LabError
from shrinklab.core.placement import MANAGED
from shrinklab.core.workspace import Record, Workspace
from shrinklab.serving import kserve

NAME = "shrinklab-locust"
WEB_PORT, WORKER_PORT = 8089, 5557
LOCUSTFILE = kit.MATERIALS / "08" / "locustfile.py"


@contextmanager
def here(workspace: Workspace, workers: int) -> Iterator[str]:
    web, port, log = programs.free_port(), programs.free_port(), workspace.folder("logs") / "locust.log"
    locust: list[object] = [sys.executable, "-B", "-m", "locust", "-f", LOCUSTFILE]
    master = ["--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", port] if workers else []
    with ExitStack() as stack:
        process = stack.enter_context(
            programs.running([*locust, "--web-host", "127.0.0.1", "--web-port", web, *master], log)
        )
        for _ in range(workers):
            stack.enter_context(
                programs.running([*locust, "--worker", "--master-host", "127.0.0.1", "--master-port", port], log)
            )
        programs.wait_until(lambda: programs.answers(f"http://127.0.0.1:{web}/metrics"), process, log)
        yield f"http://127.0.0.1:{web}"


def manifests(workers: int) -> list[Record]:
    """Anyone who can reach the master can aim it, so only this project's pods may."""

    def deployment(role: str, replicas: int, *arguments: str) -> Record:
        labels = {"app": NAME, "role": role}
        container = {
            "name": "locust",
            "image": f"docker.io/locustio/locust:{kit.versions('locust')['locust']}",
            "args": ["-f", "/lab/locustfile.py", f"--{role}", *arguments],
            "volumeMounts": [{"name": "lab", "mountPath": "/lab"}],
            "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}},
        }
        notes = {"prometheus.io/scrape": str(role == "master").lower(), "prometheus.io/port": str(WEB_PORT)}
        pod = {"containers": [container], "volumes": [{"name": "lab", "configMap": {"name": NAME}}]}
        template = {"metadata": {"labels": labels | MANAGED, "annotations": notes}, "spec": pod}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        return api.manifest("Deployment", f"{NAME}-{role}", spec=spec)

    ports = [{"name": "web", "port": WEB_PORT}, {"name": "workers", "port": WORKER_PORT}]
    return [
        api.manifest("ConfigMap", NAME, data={"locustfile.py": LOCUSTFILE.read_text(encoding="utf-8")}),
        api.manifest(
            "NetworkPolicy",
            NAME,
            spec={"podSelector": {"matchLabels": {"app": NAME}}, "ingress": [{"from": [{"podSelector": {}}]}]},
        ),
        api.manifest("Service", NAME, spec={"selector": {"app": NAME, "role": "master"}, "ports": ports}),
        deployment("master", 1),
        deployment("worker", workers, f"--master-host={NAME}"),
    ]


def address(namespace: str) -> str:
    return f"http://{NAME}.{namespace}.svc:{WEB_PORT}"


@contextmanager
def on_cluster(namespace: str, workers: int) -> Iterator[str]:
    """The pods stay afterwards, for the next test."""
    cluster = api.Cluster(namespace)
    if not api.ACCOUNT.exists():
        raise LabError("Locust's master can be reached only from the project's pods. Run this in a workbench.")
    for manifest in manifests(workers):
        cluster.apply(manifest)

    def why_not() -> str:
        return " ".join(map(nodes.why_waiting, cluster.find("pods", f"app={NAME}")))

    url = address(cluster.namespace)
    kserve.wait_for(lambda: programs.answers(f"{url}/metrics"), why_not, "Locust", 600)
    yield url
