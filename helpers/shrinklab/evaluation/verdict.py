"""Paired comparison of task results, and the verdict."""

import math
from collections.abc import Mapping
from statistics import fmean, variance
from typing import Any

from shrinklab.records.evaluation import Closeness, LimitCheck, Limits, Score, TaskResult, Verdict

Z_95 = 1.96
MIN_TOKENS = 500  # of held-out text, below which closeness cannot carry a pass
OUTCOMES: dict[str, Any] = {  # of a score's check, by its finding
    "within the limit": "pass",
    "unsettled": "unsettled",
    "past the limit, but could be chance": "inconclusive",
    "worse": "fail",
}
WITHIN, UNSETTLED, COULD_BE_CHANCE, WORSE = OUTCOMES


def paired_interval(changes: list[float]) -> tuple[float, float]:
    """Return a 95% interval for the mean change in a question's score.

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


def compare(task: str, base: TaskResult, quantized: TaskResult, max_drop: float) -> list[Score]:
    """Compare the two models on each metric, question by question where the metric is a mean."""
    scores = []
    for metric, before in base.metrics.items():
        after, sign = quantized.metrics[metric], 1 if before.higher_is_better else -1
        old, new = (fmean((side.by_question or side.by_task).values()) for side in (before, after))
        score = Score(
            task=task, metric=metric, num_fewshot=base.num_fewshot, base=old, quantized=new, higher_is_better=sign > 0
        )
        if changes := [after.by_question[key] - value for key, value in before.by_question.items()]:
            lost, gained = sum(sign * c < 0 for c in changes), sum(sign * c > 0 for c in changes)
            score = score.replace(questions=len(changes), interval=paired_interval(changes), lost=lost, gained=gained)
            score = score.replace(finding=_finding(score, max_drop))
        scores.append(score)
    return scores


def _drops(score: Score) -> tuple[float, float, float]:
    """Return how far a score fell: at least, as observed, and at most.

    They are rounded, so that 0.80 - 0.75 is not past a limit of 0.05.
    """
    sign = -1 if score.higher_is_better else 1
    least, most = sorted(round(sign * end, 9) for end in score.interval or ())
    return least, round(sign * (score.quantized - score.base), 9), most


def _finding(score: Score, max_drop: float) -> str:
    least, observed, most = _drops(score)
    if observed > max_drop:
        return WORSE if least > max_drop else COULD_BE_CHANCE
    return UNSETTLED if most > max_drop else WITHIN


def judge(closeness: Closeness, scores: list[Score], limits: Limits, available: Mapping[str, int]) -> Verdict:
    """Check each measure against its limit. `available` is how many questions each task has, asked or not."""
    checks = [*_closeness_checks(closeness, limits), _enough_text(closeness.tokens)]
    tasks = list(dict.fromkeys(score.task for score in scores))
    for task in tasks:
        own = [score for score in scores if score.task == task]
        judged = [score for score in own if score.interval] or own[:1]
        checks += [_score_check(score, limits.max_score_drop, available[task]) for score in judged]
    found = {check.outcome for check in checks}
    return Verdict(
        outcome="fail" if "fail" in found else "inconclusive" if "inconclusive" in found else "pass",
        limits=limits,
        tasks=tasks,
        checks=checks,
    )


def _closeness_checks(closeness: Closeness, limits: Limits) -> list[LimitCheck]:
    checks = []
    for setting in ("max_kl", "min_top1_agreement", "max_perplexity_ratio"):
        bound, measure = setting.split("_", 1)
        value, limit = getattr(closeness, measure), getattr(limits, setting)
        within = value <= limit if bound == "max" else value >= limit
        checks.append(
            LimitCheck(measure=measure, value=value, setting=setting, limit=limit, outcome="pass" if within else "fail")
        )
    return checks


def _enough_text(tokens: int) -> LimitCheck:
    check = LimitCheck(measure="held-out tokens", value=tokens, setting="", limit=MIN_TOKENS, outcome="pass")
    note = (
        f"{tokens} held-out tokens are too few to judge by. {MIN_TOKENS} would settle it: "
        "raise num_heldout_samples, or give more heldout_data."
    )
    return check if tokens >= MIN_TOKENS else check.replace(outcome="inconclusive", note=note)


def _score_check(score: Score, max_drop: float, available: int) -> LimitCheck:
    name, count, note = f"{score.task} {score.metric}", score.questions, ""
    if not score.interval:
        note = f"{score.task} is unsettled: none of its metrics is a mean over questions, so it rules out no drop."
    elif score.finding == UNSETTLED:
        note = f"{name} is unsettled: {count} questions rule out only a drop of more than {_drops(score)[2]:.3f}."
    elif score.finding == COULD_BE_CHANCE:
        note = (
            f"{name} is worse by {_drops(score)[1]:.3f}, with max_score_drop {max_drop:g}, but on {count} questions "
            f"that could be chance. {_to_settle(score, max_drop, available)}"
        )
    return LimitCheck(
        measure=f"{name}: change",
        value=score.quantized - score.base,
        setting="max_score_drop",
        limit=max_drop,
        outcome=OUTCOMES.get(score.finding, "unsettled"),
        note=note,
    )


def _to_settle(score: Score, max_drop: float, available: int) -> str:
    """Say how many questions would put the whole interval past the limit, if the drop stayed as it is."""
    least, observed, most = _drops(score)
    gap = observed - max_drop
    needed = max(2 * score.questions, math.ceil(score.questions * ((most - least) / 2 / gap) ** 2))
    needed = round(needed, 2 - len(str(needed)))  # two significant figures
    if needed <= available:
        return f"About {needed:,} questions would settle it: set eval_limit {needed}."
    proof = f"A chance drop shrinks with more questions, and about {needed:,} would prove one of this size."
    if available > score.questions:
        return f"{proof} To settle it, ask all that the task has: set eval_limit {available}."
    return f"{proof} The task has no more: to settle it, put a larger one in its place in eval_tasks."
