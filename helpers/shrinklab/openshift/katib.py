"""Run a search as a Katib Experiment."""

import json
import math
import time
from datetime import datetime
from typing import Any

from shrinklab.errors import LabError
from shrinklab.openshift import kube, waits
from shrinklab.openshift.placement import MANAGED, Placement
from shrinklab.openshift.pod_setup import PodSetup
from shrinklab.records import JsonObject
from shrinklab.records.tuning import Trial
from shrinklab.runtime.progress import say
from shrinklab.workflows.search import Range, Search

LABEL = "katib.kubeflow.org/metrics-collector-injection"
POLL_SECONDS = 10.0


def arguments(search: Search) -> list[str]:
    """Return a trial's command-line arguments, with the placeholders that Katib fills in."""
    return [f"--{name}=${{trialParameters.{name}}}" for name in search.space]


def experiment(name: str, search: Search, container: JsonObject, placement: Placement) -> JsonObject:
    """Build an Experiment that runs this container as a Job for each trial."""
    resources = container.get("resources", {}) | ({"limits": placement.limits} if placement.limits else {})
    pod = {
        # An Istio sidecar never exits, and would keep the trial from finishing.
        "metadata": {
            "labels": MANAGED | placement.labels,
            "annotations": {"sidecar.istio.io/inject": "false", **placement.annotations},
        },
        "spec": {
            "restartPolicy": "Never",
            "containers": [{"name": "trial", **container, "resources": resources}],
            **placement.pod_fields(),
        },
    }
    job = {"backoffLimit": 0, "activeDeadlineSeconds": math.ceil(60 * search.max_minutes), "template": pod}
    spec = {
        "objective": {
            "type": search.direction,
            "objectiveMetricName": search.objective,
            "additionalMetricNames": list(search.extra_metrics),
        },
        "algorithm": {"algorithmName": search.algorithm},
        "maxTrialCount": search.max_trials,
        "maxFailedTrialCount": search.max_trials,
        "parallelTrialCount": min(search.parallel_trials, search.max_trials),
        "parameters": [_parameter(key, options) for key, options in search.space.items()],
        "trialTemplate": {
            "primaryContainerName": "trial",
            "trialParameters": [{"name": key, "reference": key} for key in search.space],
            "trialSpec": {"apiVersion": "batch/v1", "kind": "Job", "spec": job},
        },
    }
    return kube.manifest("Experiment", name, spec=spec)


def _parameter(name: str, options: list[str] | Range) -> JsonObject:
    if not isinstance(options, Range):
        return {"name": name, "parameterType": "categorical", "feasibleSpace": {"list": options}}
    space = {"min": str(options.low), "max": str(options.high)} | (
        {"distribution": "logUniform"} if options.log else {}
    )
    return {"name": name, "parameterType": "double", "feasibleSpace": space}


def recipe_container(search: Search, values: JsonObject, setup: PodSetup, has_gpu: bool) -> JsonObject:
    """Build the container of a recipe's trial. `values` are the flat settings that all trials share.

    Katib joins a command's words into one shell line, so everything that would need quoting travels in variables.
    """
    launcher = {f"LAB_WORD_{index}": word for index, word in enumerate(setup.launcher("trial", reads_secret=False))}
    words = [
        *(f'"${name}"' for name in launcher),
        "python3",
        "-m",
        "shrinklab.openshift.pods.trial",
        *arguments(search),
    ]
    variables = {**setup.variables, **launcher, "LAB_SETTINGS": json.dumps(values)}
    secrets = [
        kube.secret_names(typed)[0] for typed in (setup.storage.secret_name, setup.storage.hf_token_secret) if typed
    ]
    return {
        "image": setup.image,
        "command": ["sh", "-c", " ".join(['cd "$(mktemp -d)" &&', *words])],
        "env": kube.variables(variables),
        "envFrom": [{"secretRef": {"name": secret, "optional": True}} for secret in secrets],
        "resources": {"requests": {"cpu": "2", "memory": "12G" if has_gpu else "4G"}},
    }


def run(cluster: kube.Cluster, manifest: JsonObject, search: Search) -> list[Trial]:
    """Create the Experiment, follow it to its end, delete it, and return its trials."""
    create(cluster, manifest)
    found = follow(cluster, manifest["metadata"]["name"], search)
    cluster.remove([manifest])
    return found


def require_usable(cluster: kube.Cluster) -> None:
    """Refuse a cluster without Katib, and a project in which Katib would collect no metrics."""
    if not cluster.has("experiments"):
        raise LabError("This cluster has no Katib. Set search_runner to optuna.")
    namespace = cluster.get("namespaces", cluster.namespace) or {"metadata": {}}
    if namespace["metadata"].get("labels", {}).get(LABEL) != "enabled":
        raise LabError(
            f"Katib would collect no metrics here. Run: kubectl label namespace {cluster.namespace} {LABEL}=enabled"
        )


def create(cluster: kube.Cluster, manifest: JsonObject) -> None:
    """Create the Experiment, unless the kit already has one of this name."""
    require_usable(cluster)
    existing = cluster.get("experiments", manifest["metadata"]["name"])
    if not (existing and kube.is_ours(existing)):
        cluster.apply(manifest)


def _states(resource: JsonObject) -> dict[str, str]:
    conditions = resource.get("status", {}).get("conditions", ())
    return {
        condition["type"]: condition.get("message", "") for condition in conditions if condition["status"] == "True"
    }


def trials(cluster: kube.Cluster, name: str, search: Search) -> list[Trial]:
    records = []
    for trial in cluster.find("trials", f"katib.kubeflow.org/experiment={name}"):
        states, status = _states(trial), trial.get("status", {})
        observed = status.get("observation", {}).get("metrics", ())
        metrics = {metric["name"]: float(metric["latest"]) for metric in observed if metric["latest"] != "unavailable"}
        error = next((states[key] or key for key in ("Failed", "Killed", "MetricsUnavailable") if key in states), None)
        if "Succeeded" in states and not {search.objective, *search.extra_metrics} <= metrics.keys():
            error = "it printed no metrics"
        ended = "complete" if "Succeeded" in states else "pruned" if "EarlyStopped" in states else "running"
        state: Any = "failed" if error else ended
        given = {item["name"]: item["value"] for item in trial["spec"]["parameterAssignments"]}
        times = [datetime.fromisoformat(status[key]) for key in ("startTime", "completionTime") if status.get(key)]
        records.append(
            Trial(
                name=trial["metadata"]["name"],
                state=state,
                parameters={key: float(v) if isinstance(search.space[key], Range) else v for key, v in given.items()},
                metrics=metrics if state == "complete" else {},
                error=error,
                trial_seconds=(times[1] - times[0]).total_seconds() if len(times) == 2 else None,
            )
        )
    return records


def follow(cluster: kube.Cluster, name: str, search: Search) -> list[Trial]:
    """Wait for the Experiment's end or the search's time limit, and return its trials."""
    deadline, said = time.monotonic() + 60 * search.max_minutes, ""
    while True:
        if (current := cluster.get("experiments", name)) is None:
            raise LabError(f"The Experiment {name} has been deleted. Start the search again.")
        found = trials(cluster, name, search)
        reasons = waits.reasons(cluster, cluster.find("pods", f"{kube.OURS},job-name"))
        line = " ".join(
            [f"{name}: {sum(t.state != 'running' for t in found)} of {search.max_trials} trials ended.", *reasons]
        )
        if line != said:
            say(said := line)
        if {"Succeeded", "Failed"} & _states(current).keys() or time.monotonic() > deadline:
            return found
        time.sleep(POLL_SECONDS)
