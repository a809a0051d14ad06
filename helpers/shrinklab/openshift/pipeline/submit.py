"""Start the pipeline, on the project's pipeline server or on this machine, and follow it to its end."""

import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import kfp
import kfp_server_api
import urllib3

from shrinklab.api.common import require_readable_by_pods
from shrinklab.config.cluster import ClusterConfig
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift import kube, nodes
from shrinklab.openshift.pipeline import definition, local
from shrinklab.records.pipeline import PipelineRun
from shrinklab.runtime.progress import say
from shrinklab.storage.connection import CA_VARIABLES
from shrinklab.storage.workspace import Workspace

POLL_SECONDS = 5
FINAL = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


def submit(settings: Settings, here: bool = False, compiled: Path | None = None) -> PipelineRun:
    """Run the quantization pipeline with these settings as its parameters: on the cluster, or `here`."""
    workspace, arguments = Workspace(settings.workspace), definition.arguments(settings)
    compiled = compiled or definition.compile_to(workspace.folder("runs") / f"{definition.NAME}.yaml", settings)
    if here:
        return local.run(compiled, arguments, settings.storage, workspace)
    require_readable_by_pods(settings)
    if "storage_class" not in settings.given_names:
        arguments["storage_class"] = _storage_class(
            kube.Cluster(settings.cluster.namespace), arguments["storage_class"]
        )
    return run_on_server(compiled, arguments, settings.cluster, workspace)


def _storage_class(cluster: kube.Cluster, usual: str) -> str:
    """Return the usual class if the cluster has it, and else its default, which a pipeline cannot ask for."""
    try:
        classes = {
            item["metadata"]["name"]: item["metadata"].get("annotations", {}) for item in cluster.find("storageclasses")
        }
    except kube.Forbidden:
        return usual
    defaults = [
        name
        for name, annotations in classes.items()
        if annotations.get("storageclass.kubernetes.io/is-default-class") == "true"
    ]
    return usual if usual in classes or not defaults else defaults[0]


def run_on_server(
    compiled: Path, arguments: Mapping[str, Any], config: ClusterConfig, workspace: Workspace
) -> PipelineRun:
    """Upload a new version, start a run of it, and report each change until it ends."""
    cluster = kube.Cluster(config.namespace)
    url = config.pipeline_url or _route(cluster)
    name = kfp.components.load_component_from_file(str(compiled)).name
    version_name = f"{name}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
    ca_bundle = next(filter(None, map(os.environ.get, CA_VARIABLES)), None)
    try:
        with workspace.quiet():
            client = kfp.Client(url, existing_token=cluster.token, namespace=cluster.namespace, ssl_ca_cert=ca_bundle)
            pipeline_id = client.get_pipeline_id(name) or client.upload_pipeline(str(compiled), name).pipeline_id
            version = client.upload_pipeline_version(str(compiled), version_name, pipeline_id=pipeline_id)
            run = client.run_pipeline(
                client.create_experiment("shrinklab").experiment_id,
                version_name,
                params=dict(arguments),
                pipeline_id=pipeline_id,
                version_id=version.pipeline_version_id,
            )
        say(f"Started the run {version_name}. It carries on if you stop following it.")
        state = _follow(client, run.run_id, cluster)
    except kfp_server_api.ApiException as error:
        raise LabError(f"The pipeline server at {url} refuses (HTTP {error.status}): {error.body}") from None
    except urllib3.exceptions.HTTPError as error:
        raise LabError(f"Cannot reach {url}. Check pipeline_url; for a self-signed one, set SSL_CERT_FILE.") from error
    if state != "SUCCEEDED":
        raise LabError(f"The run {version_name} ended as {state}. The failed step's log, in the dashboard, says why.")
    return PipelineRun(state=state, run_id=run.run_id, version=version_name)


def _route(cluster: kube.Cluster) -> str:
    route = cluster.get("routes", "ds-pipeline-dspa")
    if route is None:
        raise LabError(
            f"'{cluster.namespace}' has no pipeline server. Configure one, set pipeline_url, or use --local."
        )
    return f"https://{route['spec']['host']}"


def _follow(client: Any, run_id: str, cluster: kube.Cluster) -> str:
    said: set[str] = set()
    while True:
        run = client.get_run(run_id)
        tasks = (run.run_details and run.run_details.task_details) or ()
        lines = [f"{task.display_name}: {task.state}" for task in tasks if "driver" not in task.display_name]
        try:
            lines += filter(None, map(nodes.why_waiting, cluster.find("pods", f"pipeline/runid={run_id}")))
        except kube.Forbidden:
            lines.append("This account may not list pods, so waits cannot be explained.")
        for line in [*lines, f"Run: {run.state}"]:
            if line not in said:
                said.add(line)
                say(line)
        if run.state in FINAL:
            return run.state
        time.sleep(POLL_SECONDS)
