"""Load for a language model's server. It needs nothing but Locust.

POST a plan to the master's /run, and the answer is one record for each request:

    {"url": "http://host:8080", "api": "openai", "model": "granite-int8", "prompts": ["..."], "output_tokens": 128,
     "seconds": 35, "users": 8}

`api` is openai, tgi or triton. In place of `users`, `rate` sends that many requests a second, answered or not.
`token`, `ca_bundle` and `workers` (how many to wait for) are optional.
"""

import itertools
import json
import math
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import flask
import gevent
import gevent.lock
import gevent.queue
import requests
from locust import User, events, task
from locust.runners import MasterRunner

Record = dict[str, Any]
HEAD_START_S = 0.3
TIMEOUT_S = 120
MAX_OPEN_REQUESTS = 2000
MODELS_OWN_ENDINGS = ("stop", "eos_token", "stop_sequence")
LOOPBACK = re.compile(r"(.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1")


def body(plan: Record, prompt: str) -> tuple[str, Record]:
    """`ignore_eos` holds every answer to the same length. TGI has no such option."""
    length = {"max_tokens": plan["output_tokens"], "ignore_eos": True, "temperature": 0, "stream": True}
    if plan["api"] == "tgi":
        return "/generate_stream", {
            "inputs": prompt,
            "parameters": {"max_new_tokens": plan["output_tokens"], "details": True},
        }
    if plan["api"] == "triton":
        return f"/v2/models/{plan['model']}/generate_stream", {"text_input": prompt, "parameters": length}
    return "/v1/completions", {
        "model": plan["model"],
        "prompt": prompt,
        **length,
        "stream_options": {"include_usage": True},
    }


def read_stream(plan: Record, lines: Iterator[bytes]) -> tuple[float, int]:
    """When the first token came, and how many there were. HTTP 200 is sent before any of that is known."""
    first, pieces, counted = None, 0, None
    ending = "length" if plan["api"] == "triton" else None  # Triton's stream has no closing event
    for line in lines:
        if line.startswith(b"error:"):
            raise ValueError(line.decode(errors="replace"))
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if event.get("error") or event.get("object") == "error":
            raise ValueError(f"in the stream: {event.get('error') or event.get('message')}")
        choice, details = (event.get("choices") or [{}])[0], event.get("details") or {}
        if choice.get("text") or "token" in event or "text_output" in event:
            first, pieces = first or time.monotonic(), pieces + 1
        elif "text" in choice and not choice.get("finish_reason"):  # a token that is only part of a character
            pieces += 1
        ending = choice.get("finish_reason") or (details and details.get("finish_reason", "length")) or ending
        counted = (event.get("usage") or {}).get("completion_tokens") or details.get("generated_tokens") or counted
    tokens = counted or pieces
    if first is None or not ending:
        raise ValueError("the stream was cut short")
    if ending not in MODELS_OWN_ENDINGS and (ending != "length" or tokens < plan["output_tokens"]):
        raise ValueError(f"the answer was cut short at {tokens} of {plan['output_tokens']} tokens ({ending})")
    return first, tokens


def hidden(text: str, secret: str) -> str:
    """Blank each word that holds a piece of the secret, which a server may echo shortened or escaped."""
    pieces = {secret[start : start + 6] for start in range(max(1, len(secret) - 5))} - {""}
    return re.sub(r"\S+", lambda word: "..." if any(piece in word[0] for piece in pieces) else word[0], text[:2000])


class Share:
    """One worker's part of a plan."""

    def __init__(self, plan: Record) -> None:
        self.plan, self.zero = plan, time.monotonic() + HEAD_START_S
        self.numbers = itertools.count(plan["index"], plan["parts"])
        self.records: list[Record] = []
        self.open, self.loop_lag, self.run = 0, 0.0, secrets.randbelow(1000)

    def now(self) -> float:
        return time.monotonic() - self.zero

    def send(self, number: int, due: float) -> Record:
        """On a new connection: a server may close an idle one just as it is reused, which would count as a failure."""
        plan, start = self.plan, self.now()
        # The number keeps a server's prefix cache from answering a repeated prompt for free.
        path, content = body(plan, f"{number}.{self.run} {plan['prompts'][number % len(plan['prompts'])]}")
        record: Record = {"number": number, "start_s": start, "lag_s": max(start - due, self.loop_lag), "error": None}
        token = plan.get("token", "").strip()
        options: Record = {"headers": {"Authorization": f"Bearer {token}"} if token else {}}
        if LOOPBACK.fullmatch(urlsplit(plan["url"]).hostname or ""):  # a proxy would reach its own machine
            options["proxies"] = dict.fromkeys(("http", "https", "all"), "")
        try:
            with (
                gevent.Timeout(TIMEOUT_S, TimeoutError(f"no whole answer in {TIMEOUT_S} s")),
                requests.post(
                    plan["url"] + path, json=content, verify=plan.get("ca_bundle", True), stream=True, **options
                ) as reply,
            ):
                if not reply.ok:
                    refused_token = token and reply.status_code in (401, 403)
                    raise ValueError(
                        f"HTTP {reply.status_code} {'(the token is refused)' if refused_token else reply.text}"
                    )
                first, tokens = read_stream(plan, reply.iter_lines(None if reply.raw.chunked else 1))
            record |= {"first_token_s": first - self.zero, "output_tokens": tokens}
        except Exception as error:
            text = hidden(str(error), token)
            record |= {"first_token_s": None, "output_tokens": 0, "error": text[:200] or type(error).__name__}
        return record | {"end_s": self.now()}


class Asker(User):
    share: Share

    @task
    def ask(self) -> None:
        share = Asker.share
        number = next(share.numbers)
        due = number / share.plan["rate"] if "rate" in share.plan else max(0, share.now())
        if max(due, share.now()) >= share.plan["seconds"]:
            gevent.sleep(1e6)
        share.open += 1
        gevent.sleep(max(0, due - share.now()))
        record = share.send(number, due)
        share.records.append(record)
        share.open -= 1
        milliseconds = 1000 * (record["end_s"] - record["start_s"])
        events.request.fire(
            request_type="POST",
            name="answer",
            response_time=None if record["error"] else milliseconds,
            response_length=record["output_tokens"],
            exception=record["error"],
        )
        if record["error"]:
            gevent.sleep(0.05)  # or a dead server would be asked without a pause


@events.init.add_listener
def connect(environment: Any, **_: Any) -> None:
    runner, results, one_at_a_time = environment.runner, gevent.queue.Queue(), gevent.lock.Semaphore()

    def report_when_done(share: Share) -> None:
        while (before := share.now()) < share.plan["seconds"] or share.open:
            gevent.sleep(0.05)
            share.loop_lag = share.now() - before - 0.05
        runner.send_message("records", share.records)

    def take_share(msg: Any, **_: Any) -> None:
        Asker.share = Share(msg.data)
        gevent.spawn(report_when_done, Asker.share)

    runner.register_message("plan", take_share)
    runner.register_message("records", lambda msg, **_: results.put(msg.data))
    if not environment.web_ui:
        return

    @environment.web_ui.app.post("/run")
    def run() -> Any:
        plan, distributed = flask.request.get_json(), isinstance(runner, MasterRunner)
        if missing := {"url", "api", "model", "prompts", "output_tokens", "seconds"} - plan.keys() or (
            not {"users", "rate"} & plan.keys() and ["users"]
        ):
            return f"The plan lacks {', '.join(sorted(missing))}.", 400
        with one_at_a_time, gevent.Timeout(plan["seconds"] + 3 * TIMEOUT_S, TimeoutError("a worker is missing")):
            while distributed and len(runner.clients.ready) < max(1, plan.get("workers", 1)):
                gevent.sleep(0.1)
            workers = [node.id for node in runner.clients.ready] if distributed else [None]
            for index, worker in enumerate(workers):
                runner.send_message("plan", plan | {"index": index, "parts": len(workers)}, client_id=worker)
            users = plan.get("users") or min(
                MAX_OPEN_REQUESTS, len(workers) + math.ceil(plan["rate"] * min(plan["seconds"], 30))
            )
            try:
                runner.start(users, spawn_rate=users)
                records = [record for _ in workers for record in results.get()]
            finally:
                runner.stop()
        return flask.jsonify(sorted(records, key=lambda record: record["start_s"]))

    @environment.web_ui.app.get("/metrics")
    def metrics() -> Any:
        total = runner.stats.total
        values = {
            "locust_users": runner.user_count,
            "locust_requests_total": total.num_requests,
            "locust_failures_total": total.num_failures,
            "locust_output_tokens_total": total.total_content_length,
        }
        recent = 10 * (total.current_rps - total.current_fail_per_sec)  # Locust's percentile is of the last 10 s
        if min(recent, total.num_requests - total.num_failures) >= 20:
            values["locust_latency_p95_ms"] = total.get_current_response_time_percentile(0.95) or 0
        return flask.Response("".join(f"{name} {value}\n" for name, value in values.items()), mimetype="text/plain")
