from typing import Any


def goodput(requests: list[dict[str, Any]], seconds: float, max_wait: float) -> float:
    return sum(not r["error"] and r["first_token_s"] - r["start_s"] <= max_wait for r in requests) / seconds
