"""Figures derived from raw per-request records."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shrinklab.config.serving import LoadConfig
from shrinklab.records.loadtest import LoadFigures, LoadLevel, Request

ANSWERS = 4  # the shortest window for arrivals, in lengths of an answer
FORMULAS = {
    "window": "load_seconds after the warm-up, more on a slow server; times are of whole answers begun in it",
    "percentiles": "given only where an answer lies beyond them: p50 from 2 whole answers, p95 from 20, p99 from 100",
    "ttft": "time to first token = first_token - start",
    "tpot": "time per output token = (end - first_token) / (output_tokens - 1)",
    "latency": "end - start",
    "output_tokens_per_s": "tokens of whole answers that arrived in the window / its length",
    "goodput_per_s": "requests within max_ttft_ms and max_tpot_ms, by their share of time in the window / its length",
    "errors": "an HTTP error, an error inside the stream, a cut stream or answer, or a time-out",
    "cost_per_million_tokens": "cost_per_hour / 3600 / output_tokens_per_s * 1,000,000",
    "generator_lag": "how late Locust sent a request. If it is not small beside ttft, add locust_workers",
}


@dataclass(frozen=True)
class Window:
    """The stretch of a level that is measured, in seconds from its start."""

    start: float
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds

    def share(self, start: float, end: float) -> float:
        """Return the share of a stretch of time that lies in the window."""
        if end <= start:
            return float(self.start <= start < self.end)
        return max(0.0, min(end, self.end) - max(start, self.start)) / (end - start)


def _first_token_s(answered: Request) -> float:
    return answered.end_s if answered.first_token_s is None else answered.first_token_s


def _milliseconds(answered: Request) -> dict[str, float]:
    return {
        "ttft": 1000 * (_first_token_s(answered) - answered.start_s),
        "tpot": 1000 * (answered.end_s - _first_token_s(answered)) / max(1, answered.output_tokens - 1),
        "latency": 1000 * (answered.end_s - answered.start_s),
    }


def _tokens_within(window: Window, answered: Request) -> float:
    """Count an answer's tokens that arrived in the window, taking those after the first to be evenly spaced."""
    first = _first_token_s(answered)
    return window.share(first, first) + (answered.output_tokens - 1) * window.share(first, answered.end_s)


def _percentile(values: list[float], rank: int) -> float | None:
    """Return a percentile, or None if there are too few values for one of them to lie beyond it."""
    return float(np.percentile(values, rank)) if len(values) * (100 - rank) >= 100 else None


def window_for_users(requests: list[Request], usual: Window) -> Window:
    """Return the whole run if answers outlast the usual window, which would see only one phase of an answer."""
    answered = [request for request in requests if not request.error]
    if not answered or np.median([r.end_s - r.start_s for r in answered]) <= usual.seconds:
        return usual
    return Window(0, max(request.end_s for request in answered))


def window_for_arrivals(levels: list[LoadLevel], usual: Window) -> Window:
    """Warm up for one answer's time and measure for several, since a server that is still filling looks saturated."""
    answer = min(filter(None, (level.latency_p50_ms or level.latency_max_ms for level in levels)), default=0) / 1000
    return usual if ANSWERS * answer <= usual.seconds else Window(max(usual.start, answer), ANSWERS * answer)


def summarise(requests: list[Request], window: Window, config: LoadConfig) -> LoadFigures:
    """Derive one level's figures from its requests, by FORMULAS."""
    answered = [request for request in requests if not request.error]
    # A failure counts even if it began in the warm-up: a server that hangs then may be sent nothing else.
    measured = [r for r in requests if window.start <= (r.end_s if r.error else r.start_s) and r.start_s < window.end]
    timings = [_milliseconds(request) for request in measured if not request.error]
    tokens_per_s = sum(_tokens_within(window, request) for request in answered) / window.seconds
    good = [
        r
        for r in answered
        if (ms := _milliseconds(r))["ttft"] <= config.max_ttft_ms and ms["tpot"] <= config.max_tpot_ms
    ]
    errors = [request.error for request in measured if request.error]
    percentiles: dict[str, Any] = {
        f"{name}_p{rank}_ms": _percentile([timing[name] for timing in timings], rank)
        for name in ("ttft", "tpot", "latency")
        for rank in (50, 95, 99)
    }
    return LoadFigures(
        window_s=(window.start, window.end),
        requests=len(measured),
        errors=len(errors),
        first_error=errors[0] if errors else None,
        **percentiles,
        latency_max_ms=max((timing["latency"] for timing in timings), default=None),
        mean_output_tokens=float(np.mean([request.output_tokens for request in answered])) if answered else None,
        output_tokens_per_s=tokens_per_s,
        requests_per_s=sum(window.share(r.start_s, r.end_s) for r in answered) / window.seconds,
        goodput_per_s=sum(window.share(r.start_s, r.end_s) for r in good) / window.seconds,
        cost_per_million_tokens=config.cost_per_hour / 3600 / tokens_per_s * 1e6 if tokens_per_s else None,
        generator_lag_p95_ms=_percentile([1000 * request.lag_s for request in measured], 95),
        generator_lag_max_ms=max((1000 * request.lag_s for request in measured), default=None),
    )
