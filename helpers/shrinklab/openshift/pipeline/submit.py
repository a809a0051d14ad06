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
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift import kserve, kube, volumes, waits, wheel
from shrinklab.openshift.pipeline import definition, local
from shrinklab.openshift.placement import PVC_SUFFIX
from shrinklab.openshift.pod_setup import PodSetup
from shrinklab.records.pipeline import PipelineRun
from shrinklab.runtime.progress import say
from shrinklab.storage.connection import ca_bundle_from
from shrinklab.storage.workspace import Workspace

POLL_SECONDS = 5
VOLUME_SECONDS = 45  # how long a provisioner may keep failing before the run is stopped
WAIT_SECONDS = 1800  # how long a run may be held up for any other cause before `submit` stops following it
FINAL = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


def submit(settings: Settings, here: bool = False, compiled: Path | None = None) -> PipelineRun:
    """Run the quantization pipeline with these settings as its parameters: on the cluster, or `here`."""
    workspace = Workspace(settings.workspace)
    if not here:
        require_readable_by_pods(settings)
    compiled = compiled or definition.compile_to(workspace.folder("runs") / f"{definition.NAME}.yaml", settings)
    if here:
        return local.run(compiled, definition.arguments(settings), settings.storage, workspace)
    volumes.make_room(kube.Cluster(settings.cluster.namespace))
    arguments = definition.arguments(definition.with_volume_fitted(settings))
    return run_on_server(compiled, arguments, definition.setup_of(settings), workspace)


def run_on_server(compiled: Path, arguments: Mapping[str, Any], setup: PodSetup, workspace: Workspace) -> PipelineRun:
    """Store the wheel, upload a new version, start a run of it, and report each change until it ends."""
    config = setup.cluster
    cluster = kube.Cluster(config.namespace)
    try:
        setup.store_wheel()
    except LabError:  # from outside the cluster, the project's own connection may still reach the bucket
        wheel.build().store(kserve.find_connection(cluster, setup.storage.secret_name)[1], setup.storage.s3_prefix)
    url = config.pipeline_url or _route(cluster)
    name = kfp.components.load_component_from_file(str(compiled)).name
    version_name = f"{name}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
    ca_bundle = ca_bundle_from(os.environ)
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
    """Print each change of a run and each cause of a wait, and return its final state. A hopeless wait ends it."""
    said: set[str] = set()
    held, since = (False, False), time.monotonic()  # whether it is waiting, and whether for a volume
    while True:
        run = client.get_run(run_id)
        tasks = (run.run_details and run.run_details.task_details) or ()
        lines = [f"{task.display_name}: {task.state}" for task in tasks if "driver" not in task.display_name]
        try:
            pods = cluster.find("pods", f"pipeline/runid={run_id}")
            reasons, no_volume = waits.reasons(cluster, pods), waits.volume_failures(cluster, pods)
        except kube.Forbidden:
            reasons, no_volume = [], []
            lines.append("This account may not list pods, so waits cannot be explained.")
        for line in [*lines, *(reasons if run.state not in FINAL else ()), f"Run: {run.state}"]:
            if line not in said:
                said.add(line)
                say(line)
        if run.state in FINAL:
            return run.state
        if (bool(reasons), bool(no_volume)) != held:
            held, since = (bool(reasons), bool(no_volume)), time.monotonic()
        if no_volume and time.monotonic() - since > VOLUME_SECONDS:
            client.terminate_run(run_id)
            for name in {claim for pod in pods for claim in waits.claims_of(pod) if claim.endswith(PVC_SUFFIX)}:
                cluster.delete("persistentvolumeclaims", name)  # a terminated run skips its exit handler
            raise LabError(f"The run was stopped. {no_volume[0]}")
        if reasons and time.monotonic() - since > WAIT_SECONDS:
            raise LabError(f"The run is still waiting, and will carry on if it can. {' '.join(reasons)}")
        time.sleep(POLL_SECONDS)
