"""Paired comparison of task results, and the verdict."""

from statistics import fmean, variance

from shrinklab.core.errors import VerdictFailed
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record

Z_95 = 1.96
# Wide enough for a sound checkpoint of a 135M model, which suffers most. docs/evaluation.md has the measurements.
LIMITS = {
    "int8": {"max_kl": 0.08, "min_top1_agreement": 0.85, "max_perplexity_ratio": 1.10, "max_score_drop": 0.05},
    "fp8": {"max_kl": 0.08, "min_top1_agreement": 0.85, "max_perplexity_ratio": 1.10, "max_score_drop": 0.05},
    "int4": {"max_kl": 0.40, "min_top1_agreement": 0.65, "max_perplexity_ratio": 1.50, "max_score_drop": 0.10},
}


def limits(settings: Settings, scheme: str) -> dict[str, float]:
    return {
        name: value if getattr(settings, name) is None else getattr(settings, name)
        for name, value in LIMITS[scheme].items()
    }


def paired_interval(changes: list[float]) -> tuple[float, float]:
    """A 95% interval for the mean change in a question's score.

    Half a question is added to each of the four outcomes of a pair (Agresti and Min, 2005), so that a small sample
    in which nothing changed does not claim to be certain.
    """
    if not all(-1 <= change <= 1 for change in changes):
        margin = Z_95 * (variance(changes) / len(changes)) ** 0.5 if len(changes) > 1 else abs(changes[0])
        return fmean(changes) - margin, fmean(changes) + margin
    count = len(changes) + 2
    mean = sum(changes) / count
    margin = Z_95 * (((sum(change**2 for change in changes) + 1) / count - mean**2) / count) ** 0.5
    return max(-1, mean - margin), min(1, mean + margin)


def compare(task: str, base: Record, quantized: Record, max_drop: float) -> list[Record]:
    """One row for each metric. A drop fails when it is over the limit and too large to be chance."""
    rows = []
    for metric, before in base["metrics"].items():
        after, sign = quantized["metrics"][metric], 1 if before["higher_is_better"] else -1
        changes = [after["by_question"][key] - value for key, value in before["by_question"].items()]
        old, new = (fmean((side["by_question"] or side["by_task"]).values()) for side in (before, after))
        row = {"task": task, "metric": metric, "num_fewshot": base["num_fewshot"], "base": old, "quantized": new}
        row |= {"questions": len(changes), "interval": None, "finding": "not scored by question"}
        if changes:
            row["interval"] = paired_interval(changes)
            worst, best = sorted(sign * end for end in row["interval"])
            row["lost"], row["gained"] = sum(sign * c < 0 for c in changes), sum(sign * c > 0 for c in changes)
            if sign * (new - old) < -max_drop and best < 0:
                row["finding"] = "worse"
            else:
                row["finding"] = "within the limit" if worst >= -max_drop else "too few questions to tell"
        rows.append(row)
    return rows


def judge(closeness: Record, scores: list[Record], bounds: dict[str, float]) -> Record:
    checks = []
    for measure, limit in (
        ("kl", "max_kl"),
        ("top1_agreement", "min_top1_agreement"),
        ("perplexity_ratio", "max_perplexity_ratio"),
    ):
        value = closeness[measure]
        passed = value >= bounds[limit] if limit.startswith("min") else value <= bounds[limit]
        checks.append({"measure": measure, "value": value, "setting": limit, "limit": bounds[limit], "passed": passed})
    for row in scores:
        if row["interval"]:
            check = {"measure": f"{row['task']} {row['metric']}: change", "value": row["quantized"] - row["base"]}
            checks.append(
                check
                | {"setting": "max_score_drop", "limit": bounds["max_score_drop"], "passed": row["finding"] != "worse"}
            )
    return {"passed": all(check["passed"] for check in checks), "limits": bounds, "checks": checks}


def require_pass(record: Record) -> None:
    """Raise if a record of `evaluate` or `upload` holds a failing verdict."""
    failed = [check for check in record["verdict"]["checks"] if not check["passed"]]
    if failed:
        reasons = "; ".join(f"{c['measure']} is {c['value']:.3g}, with {c['setting']} {c['limit']:g}" for c in failed)
        kept = f" It is kept at {record['url']}." if "url" in record else ""
        raise VerdictFailed(
            f"{record['output_path']} failed: {reasons}.{kept} Try a calibrated method, more text or more bits."
        )
