import random
import re

import kit
import pytest

from shrinklab import evaluate, upload
from shrinklab.errors import VerdictFailed
from shrinklab.evaluation import verdict
from shrinklab.records.evaluation import Closeness, Limits, TaskResult, Verdict
from shrinklab.report import tables

LIMITS = Limits(max_kl=0.1, min_top1_agreement=0.8, max_perplexity_ratio=1.1, max_score_drop=0.05)
CLOSE = Closeness(
    tokens=500, kl=0.01, top1_agreement=0.95, base_perplexity=10, perplexity=10, perplexity_ratio=1, kl_by_row=[0.01]
)


def judged(lost, count, available=None, higher_is_better=True, **closeness):
    """The verdict when four fifths of the base's answers are right, and the quantized model loses some of those."""

    def scored(wrong):
        values = {str(i): float((wrong <= i < 0.8 * count) == higher_is_better) for i in range(count)}
        metric = {"higher_is_better": higher_is_better, "by_task": {}, "by_question": values}
        return TaskResult(num_fewshot=0, metrics={"acc": metric})

    scores = verdict.compare("t", scored(0), scored(lost), LIMITS.max_score_drop)
    return verdict.judge(CLOSE.replace(**closeness), scores, LIMITS, {"t": available or count})


def test_the_paired_interval_covers_the_truth():
    generator, covered = random.Random(0), 0
    for _ in range(1000):
        low, high = verdict.paired_interval(generator.choices([-1, 0, 1], [0.08, 0.88, 0.04], k=60))
        covered += low <= -0.04 <= high
    assert 930 <= covered <= 990


@pytest.mark.parametrize("higher_is_better", [True, False])
@pytest.mark.parametrize(
    ("lost", "count", "check", "outcome"),
    [
        (2, 1000, "pass", "pass"),
        (0, 10, "unsettled", "pass"),
        (3, 60, "unsettled", "pass"),  # exactly the limit
        (3, 5, "inconclusive", "inconclusive"),
        (3, 20, "inconclusive", "inconclusive"),
        (14, 200, "inconclusive", "inconclusive"),  # surely a drop, but not surely past the limit
        (30, 200, "fail", "fail"),
    ],
)
def test_a_drop_past_the_limit_never_passes(lost, count, check, outcome, higher_is_better):
    found = judged(lost, count, higher_is_better=higher_is_better)
    assert (found.checks[-1].outcome, found.outcome, found.passed) == (check, outcome, outcome == "pass")
    assert Verdict.model_validate_json(found.model_dump_json()) == found


@pytest.mark.parametrize("far", [{"kl": 0.11}, {"top1_agreement": 0.79}, {"perplexity_ratio": 1.11}])
def test_closeness_past_a_limit_fails_however_little_else_is_known(far):
    assert judged(3, 20, tokens=200, **far).outcome == "fail"


def test_a_small_task_says_what_it_rules_out():
    assert judged(0, 20).reasons == "t acc is unsettled: 20 questions rule out only a drop of more than 0.089."


def test_the_advised_number_of_questions_settles_it():
    with pytest.raises(VerdictFailed, match="is inconclusive.*could be chance") as raised:
        judged(2, 20, available=5000).require_pass("m")
    count = int(re.search(r"set eval_limit (\d+)", str(raised.value))[1])
    assert judged(count // 10, count).outcome == "fail"


def test_no_more_questions_are_advised_than_the_task_has():
    assert "put a larger one in its place in eval_tasks" in judged(2, 20).reasons
    assert "all that the task has: set eval_limit 60" in judged(2, 20, available=60).reasons


def test_a_task_with_no_mean_is_covered_but_unsettled():
    result = TaskResult(
        num_fewshot=0, metrics={"bleu": {"higher_is_better": True, "by_task": {"t": 30}, "by_question": {}}}
    )
    found = verdict.judge(CLOSE, verdict.compare("t", result, result, 0.05), LIMITS, {"t": 9})
    assert found.passed and found.tasks == ["t"] and "rules out no drop" in found.reasons


def test_too_little_heldout_text_is_inconclusive_and_not_published(evaluated, s3):
    settings = evaluated.replace(num_heldout_samples=2)
    record = evaluate(settings)
    assert record.closeness.tokens < 500 and record.verdict.outcome == "inconclusive"
    shown = repr(tables.verdict(record))
    assert "INCONCLUSIVE" in shown and "raise num_heldout_samples" in shown
    assert "rejected/" in upload(settings).folder


@pytest.mark.slow
def test_an_inconclusive_verdict_fails_the_command(evaluated):
    result = kit.command("evaluate", *kit.flags(**evaluated.replace(num_heldout_samples=2).given()), check=False)
    assert result.returncode == 1 and "500 would settle it" in result.stderr and "Traceback" not in result.stderr
