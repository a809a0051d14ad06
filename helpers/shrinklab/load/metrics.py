"""Figures derived from raw per-request records."""

import numpy as np

from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record

ANSWERS = 4  # the shortest window for arrivals, in lengths of an answer
FORMULAS = {
    "window": "load_seconds after the warm-up, more on a slow server; percentiles are of good requests begun in it",
    "ttft": "time to first token = first_token - start",
    "tpot": "time per output token = (end - first_token) / (output_tokens - 1)",
    "latency": "end - start",
    "output_tokens_per_s": "tokens that arrived in the window / its length",
    "goodput_per_s": "requests within max_ttft_ms and max_tpot_ms, by their share of time in the window / its length",
    "errors": "an HTTP error, an error inside the stream, a cut stream or a time-out",
    "cost_per_million_tokens": "cost_per_hour / 3600 / output_tokens_per_s * 1,000,000",
    "generator_lag": "how late Locust sent a request. If it is not small beside ttft, add locust_workers",
}


def _share(start: float, end: float, window: tuple[float, float]) -> float:
    """How much of a stretch of time lies in the window."""
    if end <= start:
        return float(window[0] <= start < window[1])
    return max(0.0, min(end, window[1]) - max(start, window[0])) / (end - start)


def _milliseconds(request: Record) -> dict[str, float]:
    return {
        "ttft": 1000 * (request["first_token_s"] - request["start_s"]),
        "tpot": 1000 * (request["end_s"] - request["first_token_s"]) / max(1, request["output_tokens"] - 1),
        "latency": 1000 * (request["end_s"] - request["start_s"]),
    }


def _percentile(values: list[float], rank: int) -> float | None:
    return float(np.percentile(values, rank)) if values else None


def window_for_users(requests: list[Record], settings: Settings) -> Settings:
    """A window that is shorter than an answer sees one phase of it. The whole run is then measured."""
    answered = [request for request in requests if not request["error"]]
    if not answered or np.median([r["end_s"] - r["start_s"] for r in answered]) <= settings.load_seconds:
        return settings
    return settings.replace(warmup_seconds=0, load_seconds=max(request["end_s"] for request in answered))


def window_for_arrivals(levels: list[Record], settings: Settings) -> Settings:
    """A server that is still filling up looks saturated. Warm up for one answer's time, and measure for several."""
    answer = min((level["latency_p50_ms"] / 1000 for level in levels if level["latency_p50_ms"]), default=0)
    if ANSWERS * answer <= settings.load_seconds:
        return settings
    return settings.replace(warmup_seconds=max(settings.warmup_seconds, answer), load_seconds=ANSWERS * answer)


def summarise(requests: list[Record], settings: Settings) -> Record:
    seconds = settings.load_seconds
    window = (settings.warmup_seconds, settings.warmup_seconds + seconds)
    answered = [request for request in requests if not request["error"]]
    measured = [request for request in requests if window[0] <= request["start_s"] < window[1]]
    timings = [_milliseconds(request) for request in measured if not request["error"]]
    tokens = sum(
        _share(r["first_token_s"], r["first_token_s"], window)
        + (r["output_tokens"] - 1) * _share(r["first_token_s"], r["end_s"], window)
        for r in answered
    )
    good = [
        r
        for r in answered
        if (ms := _milliseconds(r))["ttft"] <= settings.max_ttft_ms and ms["tpot"] <= settings.max_tpot_ms
    ]
    errors = [request["error"] for request in measured if request["error"]]
    return {
        "window_s": list(window),
        "requests": len(measured),
        "errors": len(errors),
        "first_error": errors[0] if errors else None,
        **{
            f"{name}_p{rank}_ms": _percentile([timing[name] for timing in timings], rank)
            for name in ("ttft", "tpot", "latency")
            for rank in (50, 95, 99)
        },
        "mean_output_tokens": float(np.mean([request["output_tokens"] for request in answered])) if answered else None,
        "output_tokens_per_s": tokens / seconds,
        "requests_per_s": sum(_share(r["start_s"], r["end_s"], window) for r in answered) / seconds,
        "goodput_per_s": sum(_share(r["start_s"], r["end_s"], window) for r in good) / seconds,
        "cost_per_million_tokens": settings.cost_per_hour / 3600 / (tokens / seconds) * 1e6 if tokens else None,
        "generator_lag_p95_ms": _percentile([1000 * request["lag_s"] for request in measured], 95),
    }
