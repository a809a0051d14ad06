"""Load tests: single requests, and the figures derived from them."""

from pathlib import Path

from shrinklab.records import Digests, Record, StageResult


class Request(Record):
    """One request of a load test. Times are in seconds from the start of its level."""

    number: int = 0
    start_s: float
    first_token_s: float | None
    end_s: float
    output_tokens: int
    lag_s: float
    error: str | None


class LoadFigures(Record):
    """The figures of one level of load. loadtest/metrics.py has their formulas."""

    window_s: tuple[float, float]
    requests: int
    errors: int
    first_error: str | None
    ttft_p50_ms: float | None
    ttft_p95_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None
    tpot_p95_ms: float | None
    tpot_p99_ms: float | None
    latency_p50_ms: float | None
    latency_p95_ms: float | None
    latency_p99_ms: float | None
    latency_max_ms: float | None = None
    mean_output_tokens: float | None
    output_tokens_per_s: float
    requests_per_s: float
    goodput_per_s: float
    cost_per_million_tokens: float | None
    generator_lag_p95_ms: float | None
    generator_lag_max_ms: float | None = None

    @property
    def failures(self) -> str:
        return f"{self.errors} of {self.requests} failed" if self.errors else ""


class LoadLevel(LoadFigures):
    """One server under a fixed number of `users`, or a fixed `rate` of arrivals."""

    role: str
    model: str
    engine: str
    load: str
    file: str  # of its requests
    users: int | None = None
    rate: float | None = None
    saturated: bool | None = None
    server_samples: list[dict[str, float]]


class LoadTest(StageResult):
    """The result of `load_test`."""

    stage = "load-test"
    quantization_type: str
    engine: str
    workload: str  # a fingerprint of the prompts, the settings and the model's files
    settings: dict[str, str | int | float]
    formulas: dict[str, str]
    levels: list[LoadLevel]
    files: Digests | None
    raw: Path  # the folder of prompts and requests
    url: str | None = None
