"""Paired comparison of task results, and the verdict."""

from statistics import fmean, variance

from shrinklab.records.evaluation import Closeness, LimitCheck, Limits, Score, TaskResult, Verdict

Z_95 = 1.96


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
    """Compare the two models on each metric. A drop is "worse" if it is over the limit and too large to be chance."""
    scores = []
    for metric, before in base.metrics.items():
        after, sign = quantized.metrics[metric], 1 if before.higher_is_better else -1
        old, new = (fmean((side.by_question or side.by_task).values()) for side in (before, after))
        score = Score(task=task, metric=metric, num_fewshot=base.num_fewshot, base=old, quantized=new)
        if changes := [after.by_question[key] - value for key, value in before.by_question.items()]:
            interval = paired_interval(changes)
            worst, best = sorted(sign * end for end in interval)
            if sign * (new - old) < -max_drop and best < 0:
                finding = "worse"
            else:
                finding = "within the limit" if worst >= -max_drop else "too few questions to tell"
            lost, gained = sum(sign * c < 0 for c in changes), sum(sign * c > 0 for c in changes)
            score = score.replace(questions=len(changes), interval=interval, finding=finding, lost=lost, gained=gained)
        scores.append(score)
    return scores


def judge(closeness: Closeness, scores: list[Score], limits: Limits) -> Verdict:
    """Check each measure against its limit. The verdict is a pass if all of them are within it."""
    kl, agreement, ratio = closeness.kl, closeness.top1_agreement, closeness.perplexity_ratio
    judged = [score for score in scores if score.interval]
    rows = [
        ("kl", kl, "max_kl", kl <= limits.max_kl),
        ("top1_agreement", agreement, "min_top1_agreement", agreement >= limits.min_top1_agreement),
        ("perplexity_ratio", ratio, "max_perplexity_ratio", ratio <= limits.max_perplexity_ratio),
        *(
            (f"{s.task} {s.metric}: change", s.quantized - s.base, "max_score_drop", s.finding != "worse")
            for s in judged
        ),
    ]
    checks = [
        LimitCheck(measure=measure, value=value, setting=setting, limit=getattr(limits, setting), passed=passed)
        for measure, value, setting, passed in rows
    ]
    return Verdict(
        outcome="pass" if all(check.passed for check in checks) else "fail",
        limits=limits,
        tasks=list(dict.fromkeys(score.task for score in judged)),
        checks=checks,
    )
