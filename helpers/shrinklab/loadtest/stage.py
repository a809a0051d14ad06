"""The load-test stage: put each server under the same levels of load, and derive figures from the requests."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import requests

from shrinklab.config.serving import LoadConfig
from shrinklab.data import texts
from shrinklab.errors import LabError
from shrinklab.loadtest import metrics, sampling
from shrinklab.loadtest.locust_master import Master
from shrinklab.loadtest.prompts import Prompts
from shrinklab.records import Digests, now
from shrinklab.records.loadtest import LoadLevel, LoadTest, Request
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import say
from shrinklab.serving.server import NO_PROXY, Server
from shrinklab.storage.atomic import write_json, write_text
from shrinklab.storage.workspace import Workspace

TOKEN_VARIABLE = "ENDPOINT_TOKEN"
SWEEP = (0.5, 1.0, 1.5, 2.5, 4.0, 6.0)  # arrival rates, as multiples of the best rate that the fixed users reached


class Workload:
    """The prompts and levels of one test, and the folder for its requests. `files` are the quantized model's."""

    def __init__(
        self, prompts: Prompts, config: LoadConfig, name: str, files: Digests | None, workspace: Workspace
    ) -> None:
        self.prompts, self.config, self.name, self.files, self.workspace = prompts, config, name, files, workspace
        self.settings = {key: value for key, value in config if key != "seed"}  # the prompts stand for the seed
        self.digest = fingerprint(prompts.texts, list(self.settings.values()), files, metrics.FORMULAS)

    @property
    def folder(self) -> Path:
        return self.workspace.folder("records", self.name, "load-test", self.digest)

    def measure(self, role: str, server: Server, master: Master) -> list[LoadLevel]:
        """Run each number of users, and then each arrival rate. With no rates given, stop at saturation."""
        config, usual = self.config, metrics.Window(self.config.warmup_seconds, self.config.load_seconds)
        levels: list[LoadLevel] = []
        self._require_room(server)

        def run(load: str, window: metrics.Window, users: int | None = None, rate: float | None = None) -> LoadLevel:
            shape = {"users": users} if users else {"rate": rate}
            with self.workspace.step(f"{server.model}, {load}"), sampling.watching(server) as samples:
                sent = self._send(server, master, window.end, shape)
            file = re.sub(r"[^a-z0-9]+", "-", f"{server.model} {load}".lower()).strip("-")[-100:] + ".jsonl"
            write_text(self.folder / file, "".join(request.model_dump_json() + "\n" for request in sent))
            if all(request.error for request in sent) and not levels:
                is_cut = "cut short at" in str(sent[0].error)
                remedy = "Lower output_tokens." if is_cut else f"Check endpoint_api and {TOKEN_VARIABLE}."
                raise LabError(f"Every request to {server.url} failed: {sent[0].error}. {remedy}")
            figures = metrics.summarise(sent, metrics.window_for_users(sent, window) if users else window, config)
            if figures.errors:
                say(f"{server.model}, {load}: {figures.failures}. The first: {figures.first_error}")
            return LoadLevel(
                **dict(figures),
                role=role,
                model=server.model,
                engine=server.engine,
                load=load,
                file=file,
                users=users,
                rate=rate,
                saturated=bool(figures.errors or figures.requests_per_s < 0.85 * rate) if rate else None,
                server_samples=samples,
            )

        for users in map(int, config.users.split(",")):
            levels.append(run(f"{users} user{'s' * (users > 1)}", usual, users=users))
        best, window = max(level.requests_per_s for level in levels), metrics.window_for_arrivals(levels, usual)
        given = [] if config.rates in ("", "none") else [float(rate) for rate in config.rates.split(",")]
        for rate in given if config.rates else [float(f"{best * factor:.2g}") for factor in SWEEP if best]:
            levels.append(run(f"{rate:g} a second", window, rate=rate))
            if levels[-1].saturated and not given:
                break
        return levels

    def _require_room(self, server: Server) -> None:
        context, asked = server.context_length() if server.api == "openai" else None, self.config.output_tokens
        if context and self.prompts.longest + asked > context:
            raise LabError(
                f"{server.model} has room for {context:,} tokens a request, and would cut answers of {asked:,} after "
                f"prompts of up to {self.prompts.longest:,}. Lower output_tokens or max_prompt_tokens."
            )

    def _send(self, server: Server, master: Master, seconds: float, shape: dict[str, Any]) -> list[Request]:
        plan = {
            "url": server.url,
            "api": server.api,
            "model": server.model,
            "token": server.token,
            "ca_bundle": server.ca_bundle,
            "prompts": self.prompts.texts,
            "output_tokens": self.config.output_tokens,
            "workers": master.workers,
            "seconds": seconds,
        }
        try:
            response = requests.post(
                f"{master.url}/run", json=plan | shape, proxies=dict(NO_PROXY), timeout=seconds + 400
            )
        except requests.RequestException as error:
            raise LabError("Locust stopped answering. See logs/locust.log in the workspace, or its pods.") from error
        if not response.ok:
            raise LabError(f"Locust refuses the run: {response.text[:300]}")
        return [Request(**request) for request in response.json()]


def load_test(
    servers: Iterable[tuple[str, Server]], master: Master, workload: Workload, quantization_type: str
) -> LoadTest:
    """Measure each server, given with its role, and save the record.

    Earlier levels of the same workload on other models are kept, so that one GPU can serve two models in turn.
    """
    write_text(
        workload.folder / "prompts.jsonl", texts.as_json_lines({"text": text} for text in workload.prompts.texts)
    )
    levels: list[LoadLevel] = []
    for role, server in servers:
        with server:
            levels += workload.measure(role, server, master)
    before, tested = workload.workspace.find(workload.name, LoadTest), {level.model for level in levels}
    if before and before.workload == workload.digest:
        levels = [level for level in before.levels if level.model not in tested] + levels
    record = LoadTest(
        output_path=workload.name,
        created_at=now(),
        quantization_type=quantization_type,
        engine=", ".join(dict.fromkeys(level.engine for level in levels)),
        workload=workload.digest,
        settings=workload.settings,
        formulas=metrics.FORMULAS,
        levels=levels,
        files=workload.files,
        raw=workload.folder,
    )
    write_json(workload.folder / "load-test.json", record.model_dump(mode="json", exclude={"raw", "url"}))
    return workload.workspace.save(record)
