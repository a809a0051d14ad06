"""`shrinklab.load_test`."""

import os
from collections.abc import Iterator
from typing import Any

from shrinklab.api.common import begin, report_progress
from shrinklab.api.deploy import service_name
from shrinklab.api.download import download
from shrinklab.api.serve import ROLES, serve
from shrinklab.config.serving import EndpointConfig
from shrinklab.config.settings import Settings
from shrinklab.data.reader import DataReader
from shrinklab.errors import LabError
from shrinklab.loadtest import locust_master, prompts, stage
from shrinklab.openshift import kserve, kube, locust_pods
from shrinklab.records.loadtest import LoadTest
from shrinklab.records.model import Quantization
from shrinklab.records.storage import Manifest
from shrinklab.runtime import digests
from shrinklab.serving.server import Server
from shrinklab.storage import folders, minio
from shrinklab.storage.connection import join
from shrinklab.storage.workspace import Workspace


def load_test(settings: Settings | None = None, /, *, on_cluster: bool = False, **keywords: Any) -> LoadTest:
    """Measure servers under load, and store the results in the workspace and the bucket.

    It tests `endpoint` if that is set, else the kit's InferenceServices that are ready, else the base and the quantized
    model in turn on this machine. With `on_cluster`, Locust runs in pods.
    """
    settings, workspace = begin(settings, keywords)
    name, prefix, workers = settings.output_path, settings.storage.s3_prefix, settings.load.locust_workers
    with workspace.step("Choosing prompts"):
        from tokenizers import Tokenizer

        rows = DataReader(settings.data, workspace).prompts(settings.load.prompts_data)
        chosen = prompts.choose(rows, settings.load, Tokenizer.from_file(f"{download(settings).path}/tokenizer.json"))
    quantized = workspace.find(name, Quantization)
    workload = stage.Workload(chosen, settings.load, name, quantized.files if quantized else None, workspace)
    scheme = quantized.plan.quantization_type if quantized else settings.recipe.quantization_type
    if on_cluster:
        locust = locust_pods.running(settings.cluster.namespace, workers or 2)
    else:
        locust = locust_master.running(workspace, workers)
    with workspace.lock(f".load-{name}"), locust as master, minio.connect(workspace) as s3:
        s3.probe(prefix)
        record = stage.load_test(_servers(settings, workspace, on_cluster), master, workload, scheme)
        results = join(prefix, "results", name, "load-test", record.workload)
        stored = folders.put(s3, record.raw, digests.of_folder(record.raw), results, Manifest(kind="results"))
        report_progress(settings, record.stage)
        return workspace.save(record.replace(url=stored.url))


def _servers(settings: Settings, workspace: Workspace, on_cluster: bool) -> Iterator[tuple[str, Server]]:
    """Yield each server with its role. A local one is started only when its turn comes."""
    if settings.endpoint.endpoint:
        yield "endpoint", _endpoint(settings.endpoint)
        return
    ready = []
    if kube.offers_kind(settings.cluster.namespace, "inferenceservices"):
        ready = list(_deployed(settings, workspace))
    if on_cluster and not ready:
        raise LabError(
            "No InferenceService is ready for Locust's pods. Run `shrinklab serve --cluster`, or set endpoint."
        )
    if not ready:
        workspace.require(settings.output_path, Quantization)
    yield from ready or ((role, serve(settings, role=role, port=0)) for role in ROLES)


def _deployed(settings: Settings, workspace: Workspace) -> Iterator[tuple[str, Server]]:
    """Yield the InferenceServices that are ready. Refuses one whose results would be credited to other weights."""
    cluster, quantized = kube.Cluster(settings.cluster.namespace), workspace.find(settings.output_path, Quantization)
    for role in ROLES:
        if server := kserve.ready_server(cluster, name := service_name(settings, role, cluster)):
            if (
                role == "quantized"
                and quantized
                and kserve.deployed_digest(cluster, name) not in (None, quantized.digest)
            ):
                raise LabError(
                    f"{name} serves other files than the workspace's {settings.output_path}. Run `shrinklab upload`, "
                    "and then `shrinklab serve --cluster`."
                )
            yield role, kserve.for_load_test(cluster, server)


def _endpoint(config: EndpointConfig) -> Server:
    url, api = config.endpoint.rstrip("/").removesuffix("/v1"), config.endpoint_api
    token, engine = os.environ.get(stage.TOKEN_VARIABLE, ""), f"an endpoint with the {api} API"
    server = Server(url, config.endpoint_model, engine, api, token, kube.ca_bundle_for(url))
    if api == "triton" and not server.model:
        raise LabError("Triton's route holds the model's name. Set endpoint_model.")
    server.model = server.model or (next(iter(server.models())) if api == "openai" else url)
    return server
