"""The pipeline's components. kfp copies each function's source into the YAML, so each imports what it uses."""

# mypy: disable-error-code="valid-type"

import inspect
from collections.abc import Callable
from typing import Any

from kfp import dsl, kubernetes
from kfp.dsl import HTML, Metrics, Output

from shrinklab.openshift.placement import MANAGED, Placement
from shrinklab.openshift.pod_setup import STEP_REQUESTS, PodSetup

RETRIES = 2


def check(
    settings: dsl.OutputPath(str),
    secret: dsl.OutputPath(str),
    accelerator: dsl.OutputPath(str),
    count: dsl.OutputPath(str),
    selector: dsl.OutputPath(dict),
    volume_selector: dsl.OutputPath(dict),
    taints: dsl.OutputPath(list),
    size: dsl.OutputPath(str),
    storage: dsl.OutputPath(str),
    modes: dsl.OutputPath(list),
) -> None:
    paths = dict(locals())
    import json
    import pathlib
    import sys

    from shrinklab.openshift.pods.check import run

    # The inputs come from the settings model when this is compiled, so they are not in the signature above.
    parameters = json.loads(sys.argv[sys.argv.index("--executor_input") + 1])["inputs"]["parameterValues"]
    for name, value in run(parameters).items():
        pathlib.Path(paths[name]).write_text(value if isinstance(value, str) else json.dumps(value), encoding="utf-8")


def download(settings: str) -> None:
    from shrinklab.openshift.pods.download import run

    run(settings)


def quantize(settings: str, sizes: Output[Metrics]) -> None:
    from shrinklab.openshift.pods.quantize import run

    for name, value in run(settings).items():
        sizes.log_metric(name, value)


def evaluate(settings: str, scores: Output[Metrics], report: Output[HTML]) -> None:
    import pathlib

    from shrinklab.openshift.pods.evaluate import run

    metrics, page = run(settings)
    for name, value in metrics.items():
        scores.log_metric(name, value)
    pathlib.Path(report.path).write_text(page, encoding="utf-8")


def upload(settings: str) -> str:
    from shrinklab.openshift.pods.upload import run

    return run(settings)


def probe(resource: str, count: int) -> str:
    from shrinklab.openshift.pods.probe import run

    return run(resource, count)


def with_signature(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> Callable[..., Any]:
    """Give a function these parameters. kfp reads them from its signature, and ours come from the settings."""
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def component(function: Callable[..., Any], setup: PodSetup) -> Any:
    """Build a step whose container first installs the kit, unless its image has it."""
    made = dsl.component(function, base_image=setup.image, install_kfp_package=False)
    container = made.component_spec.implementation.container
    container.command = [*setup.launcher(function.__name__), *container.command]
    return made


def prepare(task: Any, step: str, setup: PodSetup) -> Any:
    """Set a task's resources, retries and labels. Caching is off: a cached download would leave the volume empty."""
    cpu, memory = STEP_REQUESTS.get(step, ("500m", "2G"))
    task.set_caching_options(False).set_cpu_request(cpu).set_memory_request(memory)
    task.set_retry(RETRIES, backoff_duration="10s", backoff_factor=2, backoff_max_duration="86400s")
    for name, value in setup.variables.items():
        task.set_env_variable(name, value)
    for key, value in MANAGED.items():
        kubernetes.add_pod_label(task, key, value)
    return task


def place(task: Any, placement: Placement) -> Any:
    """Apply a placement. Its resource, count, selector and tolerations may each be a pipeline parameter."""
    if _is_set(placement.count):
        task.set_accelerator_type(placement.resource).set_accelerator_limit(placement.count)
    if isinstance(placement.node_selector, dict):
        for key, value in placement.node_selector.items():
            kubernetes.add_node_selector(task, key, value)
    else:
        kubernetes.add_node_selector_json(task, placement.node_selector)
    kubernetes.add_toleration_json(task, placement.tolerations)
    if placement.preferred:
        kubernetes.add_node_affinity(task, placement.preferences, weight=100)
    for key, value in placement.labels.items():
        kubernetes.add_pod_label(task, key, value)
    for key, value in placement.annotations.items():
        kubernetes.add_pod_annotation(task, key, value)
    return task


def _is_set(count: Any) -> bool:
    return not isinstance(count, int) or count > 0
