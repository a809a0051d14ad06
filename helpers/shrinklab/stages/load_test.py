"""Put the base and the quantized model, or any endpoint, under the same load."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import requests

from shrinklab.cluster import api
from shrinklab.core import checkpoint
from shrinklab.core.errors import LabError
from shrinklab.core.progress import step
from shrinklab.core.settings import Settings, names_in
from shrinklab.core.workspace import Record, Workspace, fingerprint, write_json, write_text
from shrinklab.load import locust_master, metrics, prompts, sampling
from shrinklab.serving.server import Server
from shrinklab.stages import serve
from shrinklab.stages.download import download
from shrinklab.storage import folders, minio
from shrinklab.storage.connection import join
from shrinklab.storage.data import with_local_data
from shrinklab.storage.whereabouts import announce

TOKEN_VARIABLE = "ENDPOINT_TOKEN"
SWEEP = (0.5, 1.0, 1.5, 2.5, 4.0, 6.0)  # arrival rates, over the best rate that the fixed users reached


def load_test(settings: Settings, on_cluster: bool = False) -> Record:
    """With one GPU, test one InferenceService and then the other: results of the same workload are kept together."""
    workspace, name = Workspace(settings.workspace), settings.output_path
    with step("Choosing prompts", workspace):
        from tokenizers import Tokenizer

        chosen = prompts.choose(
            with_local_data(settings), Tokenizer.from_file(f"{download(settings)['path']}/tokenizer.json")
        )
    shaping = [key for key in names_in("load") if not key.startswith("endpoint")]
    made = workspace.find(name, "quantize") or {}
    workload = fingerprint(chosen, [getattr(settings, key) for key in shaping], made.get("files"))
    workers = settings.locust_workers or 2 * on_cluster
    master = (
        locust_master.on_cluster(settings.namespace, workers) if on_cluster else locust_master.here(workspace, workers)
    )
    with workspace.lock(f".load-{name}"), master as locust, minio.connect(workspace) as s3:
        s3.probe(settings.s3_prefix)
        folder, levels = workspace.folder("records", name, "load-test", workload), []
        write_text(folder / "prompts.jsonl", "".join(json.dumps({"text": prompt}) + "\n" for prompt in chosen))
        for role, server in _servers(settings, on_cluster):
            with server:
                plan = _plan(server, settings, chosen, workers)
                levels += [{"role": role, **level} for level in _sweep(server, locust, plan, settings, folder)]
        before = workspace.find(name, "load-test") or {}
        tested = {level["model"] for level in levels}
        kept = (
            [level for level in before["levels"] if level["model"] not in tested]
            if before.get("workload") == workload
            else []
        )
        record = {
            "output_path": name,
            "quantization_type": made.get("plan", {}).get("quantization_type", settings.quantization_type),
            "engine": ", ".join(dict.fromkeys(level["engine"] for level in kept + levels)),
            "workload": workload,
            "settings": {key: getattr(settings, key) for key in shaping},
            "formulas": metrics.FORMULAS,
            "levels": kept + levels,
            "files": made.get("files"),
        }
        write_json(folder / "load-test.json", record)
        workspace.save(name, "load-test", record := record | {"raw": str(folder)})
        results = join(settings.s3_prefix, "results", name, "load-test", workload)
        stored = folders.put(s3, folder, checkpoint.digests(folder), results, {"kind": "results"})
        announce(settings, "load-test")
        return workspace.save(name, "load-test", record | {"url": stored["url"]})


def remove(settings: Settings) -> list[str]:
    return api.Cluster(settings.namespace).remove(locust_master.manifests(workers=0))


def _servers(settings: Settings, on_cluster: bool) -> Iterator[tuple[str, Server]]:
    """The given endpoint; else the kit's InferenceServices that are ready; else each model in turn on this machine."""
    if settings.endpoint:
        url, kind = settings.endpoint.rstrip("/").removesuffix("/v1"), settings.endpoint_api
        server = Server(
            url, settings.endpoint_model, f"an endpoint with the {kind} API", os.environ.get(TOKEN_VARIABLE, "")
        )
        if kind == "triton" and not server.model:
            raise LabError("Triton's route holds the model's name. Set endpoint_model.")
        server.model = server.model or (
            server.request("/v1/models").json()["data"][0]["id"] if kind == "openai" else url
        )
        yield "endpoint", server
        return
    roles = serve.ROLES if api.offers_kind(settings.namespace, "inferenceservices") else ()
    ready = [(role, found) for role in roles if (found := serve.deployed(settings, role))]
    if on_cluster and not ready:
        raise LabError(
            "No InferenceService is ready for Locust's pods. Run `shrinklab serve --cluster`, or set endpoint."
        )
    if not ready:
        Workspace(settings.workspace).require(settings.output_path, "quantize")
    yield from ready or ((role, serve.serve(settings.replace(port=0), role)) for role in serve.ROLES)


def _plan(server: Server, settings: Settings, chosen: list[str], workers: int) -> Record:
    return {
        "url": server.url,
        "api": settings.endpoint_api,
        "model": server.model,
        "token": server.token,
        "ca_bundle": server.ca_bundle,
        "prompts": chosen,
        "output_tokens": settings.output_tokens,
        "workers": workers,
    }


def _sweep(server: Server, locust: str, plan: Record, settings: Settings, folder: Path) -> list[Record]:
    def level(load: str, timing: Settings, **shape: float) -> Record:
        run = plan | shape | {"seconds": timing.warmup_seconds + timing.load_seconds}
        with step(f"{server.model}, {load}", Workspace(settings.workspace)), sampling.watching(server) as samples:
            try:
                response = requests.post(f"{locust}/run", json=run, timeout=run["seconds"] + 400)
            except requests.RequestException as error:
                raise LabError(
                    "Locust stopped answering. See logs/locust.log in the workspace, or its pods."
                ) from error
        if not response.ok:
            raise LabError(f"Locust refuses the run: {response.text[:300]}")
        raw, file = response.json(), f"{api.resource_name(f'{server.model} {load}'.replace('.', '-'))[-100:]}.jsonl"
        write_text(folder / file, "".join(json.dumps(request) + "\n" for request in raw))
        if all(request["error"] for request in raw) and not levels:
            raise LabError(
                f"Every request to {server.url} failed: {raw[0]['error']}. Check endpoint_api and {TOKEN_VARIABLE}."
            )
        about = {"model": server.model, "engine": server.engine, "load": load, "file": file, **shape}
        timing = metrics.window_for_users(raw, timing) if "users" in shape else timing
        return {**about, **metrics.summarise(raw, timing), "server_samples": samples}

    levels: list[Record] = []
    for users in map(int, settings.users.split(",")):
        levels.append(level(f"{users} user{'s' * (users > 1)}", settings, users=users))
    best, timing = max(each["requests_per_s"] for each in levels), metrics.window_for_arrivals(levels, settings)
    given = [] if settings.rates in ("", "none") else [float(rate) for rate in settings.rates.split(",")]
    for rate in given if settings.rates else [float(f"{best * factor:.2g}") for factor in SWEEP if best]:
        levels.append(measured := level(f"{rate:g} a second", timing, rate=rate))
        measured["saturated"] = bool(measured["errors"] or measured["requests_per_s"] < 0.85 * rate)
        if measured["saturated"] and not given:
            break
    return levels
