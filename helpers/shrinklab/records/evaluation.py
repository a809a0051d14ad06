"""Measurements of a quantized model, and the verdict on them."""

from typing import Any, Literal

from pydantic import computed_field, model_validator

from shrinklab.errors import VerdictFailed
from shrinklab.records import Digests, Record, StageResult
from shrinklab.records.model import ModelIdentity, Plan


class Limits(Record):
    max_kl: float
    min_top1_agreement: float
    max_perplexity_ratio: float
    max_score_drop: float


class LimitCheck(Record):
    """One measure against its limit. An `unsettled` one is within it, but on too few questions to rule out a drop."""

    measure: str
    value: float
    setting: str  # blank if no setting moves the limit
    limit: float
    outcome: Literal["pass", "unsettled", "inconclusive", "fail"]
    note: str = ""  # what an unsettled check does rule out, or what would settle an inconclusive one

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.outcome in ("pass", "unsettled")

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "outcome" in stored or "passed" not in stored:
            return stored
        return {**stored, "outcome": "pass" if stored["passed"] else "fail"}


class Verdict(Record):
    outcome: Literal["pass", "fail", "inconclusive"]
    limits: Limits
    tasks: list[str]  # those that it covers
    checks: list[LimitCheck]
    made_with: dict[str, Any] = {}  # the evaluation's settings; format 1 has none

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.outcome == "pass"

    @property
    def label(self) -> str:
        """The outcome as tables show it: anything but a pass stands out."""
        return "pass" if self.passed else self.outcome.upper()

    @property
    def reasons(self) -> str:
        """Sentences on why it failed, on what would settle it, or on what a pass leaves unsettled. May be blank."""
        if self.outcome == "fail":
            failed = [check for check in self.checks if check.outcome == "fail"]
            return "; ".join(f"{c.measure} is {c.value:.3g}, with {c.setting} {c.limit:g}" for c in failed) + "."
        return " ".join(check.note for check in self.checks if check.note and check.passed == self.passed)

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "outcome" in stored or "passed" not in stored:
            return stored
        tasks = [check["measure"].split()[0] for check in stored["checks"] if check["setting"] == "max_score_drop"]
        return {**stored, "outcome": "pass" if stored["passed"] else "fail", "tasks": list(dict.fromkeys(tasks))}

    def require_pass(self, name: str, kept_at: str = "") -> None:
        """Raise VerdictFailed, with the reasons and a remedy, unless this is a pass."""
        kept = f" It is kept at {kept_at}." if kept_at else ""
        if self.outcome == "fail":
            raise VerdictFailed(f"{name} failed: {self.reasons}{kept} Try a calibrated method, more text or more bits.")
        if self.outcome == "inconclusive":
            raise VerdictFailed(f"The verdict on {name} is inconclusive. {self.reasons}{kept}")


class Closeness(Record):
    """How far a model's next-token distribution is from its base's, on held-out text."""

    tokens: int
    kl: float
    top1_agreement: float
    base_perplexity: float
    perplexity: float
    perplexity_ratio: float
    kl_by_row: list[float]


class MetricResult(Record):
    higher_is_better: bool
    by_task: dict[str, float]  # lm-eval's own figure, for each member of a group
    by_question: dict[str, float]  # empty unless the metric is a mean over questions


class TaskResult(Record):
    """One model's results on one task, by metric."""

    num_fewshot: int
    metrics: dict[str, MetricResult]


class Score(Record):
    """One metric of one task, for both models."""

    task: str
    metric: str
    num_fewshot: int
    base: float
    quantized: float
    higher_is_better: bool = True
    questions: int = 0
    interval: tuple[float, float] | None = None  # 95%, for the change
    finding: str = "not scored by question"
    lost: int | None = None
    gained: int | None = None


class Answer(Record):
    question: str
    base: str
    quantized: str


class EvaluationData(Record):
    """What a model was tested on. Two evaluations can be compared only if these digests are equal."""

    heldout_data: str
    heldout_digest: str
    task_digests: dict[str, str]  # of each task's questions, limit and few-shot count
    checked_against: str | None = None  # the calibration text that it was compared with, if there is any to be had
    rows_left_out: int = 0  # held-out rows that the calibration text also has


class Evaluation(StageResult):
    """The result of `evaluate`. Its verdict holds for exactly these `files`."""

    stage = "evaluate"
    model_id: str
    plan: Plan
    bytes: int
    base_bytes: int
    engine: str
    bos: str
    base_reused: bool
    closeness: Closeness
    scores: list[Score]
    answers: list[Answer]
    verdict: Verdict
    files: Digests
    base: ModelIdentity | None = None  # format 1 has none of these three
    data: EvaluationData | None = None
    device: str | None = None
    task_engines: dict[str, str] = {}  # the engine that scored both models, by task
    engine_fallback: str = ""  # why transformers generated the answers, where vLLM would have been faster

    def require_pass(self) -> None:
        """Raise VerdictFailed unless the verdict is a pass."""
        self.verdict.require_pass(self.output_path)
