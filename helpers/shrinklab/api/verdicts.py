"""The verdict that stands on a model: the latest on its exact files, if that covers what the settings ask for."""

from pathlib import Path
from typing import Any

from shrinklab.config.job import BUNDLED_TEXT, EvaluationConfig
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.records import Digests
from shrinklab.records.evaluation import Evaluation, Verdict
from shrinklab.records.model import Checkpoint
from shrinklab.records.storage import Judgement
from shrinklab.runtime import digests
from shrinklab.runtime.progress import say
from shrinklab.storage import verdicts
from shrinklab.storage.connection import Connection
from shrinklab.storage.workspace import Workspace

EVALUATE_AGAIN = "Run notebook 04_evaluate, or `shrinklab evaluate`, with these settings."
OF_TASKS = ("eval_limit", "num_fewshot")  # these have no effect without a task


def made_with(config: EvaluationConfig) -> dict[str, Any]:
    """Describe an evaluation's settings, for its verdict to record."""
    return config.model_dump(mode="json") | {"heldout_content": _content(config.heldout_data)}


def standing(settings: Settings, files: Digests, workspace: Workspace, s3: Connection | None = None) -> Judgement:
    """Return the latest verdict on these files. Refuses if there is none, or if it does not cover the settings."""
    name = settings.output_path
    judgement = verdicts.latest(name, files, workspace, s3, settings.storage.s3_prefix)
    evaluation = workspace.find(name, Evaluation)
    if judgement is None:
        if evaluation is None:
            raise workspace.missing(name, Evaluation.stage)
        raise LabError(f"The files of {name} have changed since its verdict. {EVALUATE_AGAIN}")
    verdict = judgement.verdict
    gap = _other_limits(settings, verdict) or _other_tests(settings, verdict)
    if not gap and not verdict.made_with and evaluation and evaluation.files == files:
        gap = _other_questions(settings, evaluation, workspace)
    if gap:
        raise LabError(f"{name} was judged with {gap}, and its verdict was {verdict.outcome}. {EVALUATE_AGAIN}")
    return judgement


def say_verdict(settings: Settings, checkpoint: Checkpoint, workspace: Workspace) -> str:
    """Print and return the verdict that stands, for the stages that also take a model with no pass."""
    try:
        verdict = standing(settings, checkpoint.files, workspace).verdict
        words = "pass" if verdict.passed else f"{verdict.outcome}. {verdict.reasons}".strip()
    except LabError as error:
        words = f"none. {error}"
    say(f"Verdict on {checkpoint.output_path}: {words}")
    return words


def refresh_report(name: str, workspace: Workspace) -> None:
    """Write a model's report again, if it has one, so that it shows no verdict that has been overtaken."""
    from shrinklab.report import page

    if page.path(name, workspace).exists():
        from shrinklab.report import plots

        page.write(name, workspace, plots.for_report)


def _other_limits(settings: Settings, verdict: Verdict) -> str:
    wanted = dict(settings.verdict.over(verdict.limits))
    return next((f"{key} {limit}, not {wanted[key]}" for key, limit in verdict.limits if wanted[key] != limit), "")


def _other_tests(settings: Settings, verdict: Verdict) -> str:
    """Name a task or an evaluation setting that the user has asked for, and the verdict was not made with."""
    config, used = settings.evaluation, verdict.made_with
    asked = {name: value for name, value in settings.given().items() if name in EvaluationConfig.model_fields}
    ran = used.get("eval_tasks") or ",".join(verdict.tasks) or "none"
    if asked.pop("eval_tasks", None) and not set(config.tasks) <= set(ran.split(",")):
        return f"eval_tasks {ran}, not {config.eval_tasks}"
    if "heldout_data" in asked and used and (content := _content(config.heldout_data)):
        if content != used["heldout_content"]:
            return f"other held-out text than {config.heldout_data} now holds"
        del asked["heldout_data"]
    for name, value in asked.items():
        if used.get(name, value) != value and (verdict.tasks or name not in OF_TASKS):
            return f"{name} {'auto' if used[name] is None else used[name]}, not {value}"
    return ""


def _other_questions(settings: Settings, evaluation: Evaluation, workspace: Workspace) -> str:
    """Compare the few-shot count and the limit with the scores of a format 1 record, which holds no settings."""
    config = settings.evaluation
    for score in evaluation.scores:
        if "num_fewshot" in settings.given_names and score.num_fewshot != config.num_fewshot:
            return f"num_fewshot {score.num_fewshot}, not {config.num_fewshot}"
    if "eval_limit" not in settings.given_names:
        return ""
    counts = {score.task: score.questions for score in evaluation.scores if score.questions}
    for task, count in counts.items():
        if count != config.eval_limit and count != (wanted := _count_questions(task, settings, workspace)):
            return f"{count} questions of {task}, not {wanted}"
    return ""


def _count_questions(task: str, settings: Settings, workspace: Workspace) -> int:
    from shrinklab.data.reader import DataReader
    from shrinklab.evaluation import tasks

    with workspace.quiet():
        (spec,) = tasks.specs(
            settings.evaluation.replace(eval_tasks=task), DataReader(settings.data, workspace).data_dir
        )
        return sum(min(spec.limit, len(member.eval_docs)) for member in tasks.load(spec).members.values())


def _content(location: str) -> str | None:
    """Return a digest of a file or folder on this machine, or None for any other location."""
    path = Path(location).expanduser()
    if location == BUNDLED_TEXT or not path.exists():
        return None
    return digests.fingerprint(digests.of_folder(path)) if path.is_dir() else digests.sha256(path)
