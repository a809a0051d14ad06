"""The quantization pipeline and the accelerator smoke check, and their YAML.

An exit task cannot take another task's output. So the outer pipeline creates the volume and hands its name to a
middle one, which runs the steps inside `ExitHandler(DeletePVC)`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from kfp import compiler, dsl, kubernetes

from shrinklab.api.common import on_this_machine
from shrinklab.config.cluster import ClusterConfig
from shrinklab.config.settings import Settings, field_of, names_in
from shrinklab.errors import LabError
from shrinklab.openshift import kube, volumes
from shrinklab.openshift.kube import secret_names
from shrinklab.openshift.pipeline import steps
from shrinklab.openshift.placement import PVC_SUFFIX, Placement
from shrinklab.openshift.pod_setup import PodSetup
from shrinklab.openshift.pods import check, environment
from shrinklab.storage.atomic import writing

NAME = "shrinklab-quantization"
MOUNTS = {environment.VOLUME: "/mnt/volume", environment.CONNECTION: "/mnt/connection"}
GROUPS = ("model", "recipe", "calibration", "evaluation", "verdict", "data", "storage", "placement", "volume")
PARAMETERS = ("output_path", "overwrite", "wheel_url", *names_in(*GROUPS))
# What the first step works out for the later ones.
RESOLVED = {"settings": str, "secret": str, "accelerator": str, "count": str}
RESOLVED_JSON: dict[str, type] = {"selector": dict, "volume_selector": dict, "taints": list}
# OpenShift AI 2.19 cannot take these as run parameters.
BAKED_IN = ("secret_name", *names_in("placement"))


def setup_of(settings: Settings) -> PodSetup:
    return PodSetup(settings.cluster, settings.storage)


class Run:
    """What the wiring works with: the run's parameters as attributes, and a way to add each step."""

    def __init__(self, compiled_with: Settings, channels: Mapping[str, Any]) -> None:
        self._settings, self._channels = compiled_with, dict(channels)
        if compiled_with.cluster.openshift_ai == "2.19":
            self._channels |= check.resolve(compiled_with) | {
                "secret": secret_names(compiled_with.storage.secret_name)[0]
            }
            self._channels["count"] = compiled_with.placement.accelerator_count

    def __getattr__(self, name: str) -> Any:
        try:
            return self._channels[name]
        except KeyError:
            raise AttributeError(f"The pipeline has no parameter '{name}'. Add it to `extra`.") from None

    def step(self, function: Callable[..., Any], gpu: bool = False) -> Any:
        """Add one of the kit's steps. One with no GPU is placed too, so that the volume is in the GPU's zone."""
        task = steps.component(function, setup_of(self._settings))(settings=self.settings)
        steps.prepare(task, function.__name__, setup_of(self._settings))
        kubernetes.mount_pvc(task, self.volume, MOUNTS[environment.VOLUME])
        kubernetes.use_secret_as_volume(task, self.secret, MOUNTS[environment.CONNECTION])
        for name, path in MOUNTS.items():
            task.set_env_variable(name, path)
        placement = replace(
            Placement.of(self._settings.placement), node_selector=self.volume_selector, tolerations=self.taints, count=0
        )
        if gpu:
            placement = replace(placement, resource=self.accelerator, count=self.count, node_selector=self.selector)
        return steps.place(task, placement)


def wiring(run: Run) -> None:
    downloaded = run.step(steps.download)
    quantized = run.step(steps.quantize, gpu=True).after(downloaded)
    evaluated = run.step(steps.evaluate, gpu=True).after(quantized)
    run.step(steps.upload).after(evaluated)


def arguments(settings: Settings) -> dict[str, Any]:
    """Return these settings as run parameters. One that is left to the kit is the word `auto`."""
    values, baked_in = (
        check.for_pipeline(settings).values(),
        BAKED_IN if settings.cluster.openshift_ai == "2.19" else (),
    )
    baked_in += ("wheel_url",) if settings.cluster.image else ()
    as_text = {name: "auto" if values[name] is None else str(values[name]) for name in PARAMETERS}
    return {
        name: as_text[name] if field_of(name).default is None else values[name]
        for name in PARAMETERS
        if name not in baked_in
    }


def with_volume_fitted(settings: Settings) -> Settings:
    """Return the settings with a storage class and an access mode that the cluster has, if there is one to ask."""
    if not kube.offers_kind(settings.cluster.namespace, "persistentvolumeclaims"):
        return settings
    return settings.replace(**volumes.fitted(kube.Cluster(settings.cluster.namespace), settings.volume))


def _default_settings(settings: Settings) -> Settings:
    """Return the workshop profile, with each of this lab's own settings that a pod can use."""
    local = {"profile", "workspace", "output_path", *on_this_machine(settings)}
    own = {name: value for name, value in settings.given().items() if name not in local}
    return with_volume_fitted(Settings.of(profile="workshop", **own))


def _parameters(types: Mapping[str, type], defaults: Mapping[str, Any] = {}) -> list[inspect.Parameter]:
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return [inspect.Parameter(name, kind, default=defaults.get(name, empty), annotation=types[name]) for name in types]


def _pipeline(
    name: str, body: Callable[[dict[str, Any]], Any], parameters: list[inspect.Parameter], doc: str = ""
) -> Any:
    def function(*channels: Any) -> None:
        body({parameter.name: channel for parameter, channel in zip(parameters, channels, strict=True)})

    function.__doc__ = doc or None
    return dsl.pipeline(steps.with_signature(function, parameters), name=name)


def build(settings: Settings, wire: Callable[[Run], Any] = wiring, extra: Mapping[str, Any] = {}) -> Any:
    """Build the pipeline, with defaults that work in this lab. `extra` adds run parameters, each with its default."""
    settings = _default_settings(settings)
    defaults, setup = arguments(settings), setup_of(settings)
    if defaults["output_path"] != check.DEFAULT_OUTPUT:  # the name must follow the run's model and type
        defaults["output_path"] = "auto"
    types = {name: type(value) for name, value in {**defaults, **extra}.items()}
    resolved = {**RESOLVED, **RESOLVED_JSON}
    handed = _parameters({"volume": str, **resolved, **{name: types[name] for name in extra}})
    baked = {name: value for name, value in settings.values().items() if name in BAKED_IN and name not in defaults}

    inner = _pipeline("steps", lambda channels: wire(Run(settings, channels)), handed)

    def on_volume(channels: dict[str, Any]) -> None:
        with dsl.ExitHandler(kubernetes.DeletePVC(pvc_name=channels["volume"]).set_caching_options(False)):
            inner(**channels).set_caching_options(False)

    middle = _pipeline("on-volume", on_volume, handed)
    inputs = _parameters({name: type(value) for name, value in {**defaults, **baked}.items()})
    outputs = [p for p in inspect.signature(steps.check).parameters.values() if p.name not in PARAMETERS]
    first = steps.component(steps.with_signature(steps.check, outputs + inputs), setup)

    def outer(channels: dict[str, Any]) -> None:
        checked = steps.prepare(first(**{name: channels[name] for name in defaults}, **baked), "check", setup).outputs
        volume = kubernetes.CreatePVC(
            pvc_name_suffix=PVC_SUFFIX,
            size=checked["size"],
            storage_class_name=checked["storage"],
            access_modes=checked["modes"],
        ).set_caching_options(False)
        passed = {name: checked[name] for name in resolved} | {name: channels[name] for name in extra}
        middle(volume=volume.outputs["name"], **passed).set_caching_options(False)

    described = "".join(f"    {name}: {field_of(name).description}\n" for name in defaults)
    doc = f"Download, quantize, evaluate and upload a language model.\n\nArgs:\n{described}"
    return _pipeline(NAME, outer, _parameters(types, {**defaults, **extra}), doc)


def smoke_check(setup: PodSetup, placements: Mapping[str, Placement]) -> Any:
    """Build a pipeline with a step for each placement, which reports its device and fails if there is none."""

    def body(_: dict[str, Any]) -> None:
        for name, placement in placements.items():
            task = steps.component(steps.probe, setup)(resource=placement.resource, count=placement.count)
            steps.place(steps.prepare(task.set_display_name(name), "probe", setup), placement)

    return _pipeline("shrinklab-smoke-check", body, [])


def write(pipeline: Any, path: Path, config: ClusterConfig) -> Path:
    """Compile a pipeline into a YAML file for the cluster's release."""
    if path.suffix not in (".yaml", ".yml"):
        raise LabError(f"{path} should end in .yaml, which is what the dashboard imports.")
    with writing(path) as partial:
        compiler.Compiler().compile(pipeline, str(partial))
        text = partial.read_text(encoding="utf-8")
        documents = list(yaml.load_all(text, yaml.CSafeLoader))
        if config.openshift_ai == "2.19":
            documents = _without_new_fields(documents)
        header = "".join(takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True)))
        partial.write_text(header + kube.as_yaml(documents), encoding="utf-8")  # the server's parser is Go's
    return path


def _without_new_fields(node: Any) -> Any:
    """Drop two fields that 2.19 refuses. kfp also writes older fields that mean the same."""
    if isinstance(node, dict):
        return {
            k: _without_new_fields(v) for k, v in node.items() if k not in ("pvcNameParameter", "secretNameParameter")
        }
    return [_without_new_fields(item) for item in node] if isinstance(node, list) else node


def compile_to(path: Path, settings: Settings) -> Path:
    """Write the quantization pipeline's YAML. To run on a cluster, it also needs `PodSetup.provide`."""
    return write(build(settings), path, settings.cluster)
