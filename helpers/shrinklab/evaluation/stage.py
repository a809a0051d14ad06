"""The evaluate stage: compare a checkpoint with its base model, and give a verdict on exactly those files."""

from shrinklab.config.formats import limits_for
from shrinklab.config.job import VerdictConfig
from shrinklab.data import tokens
from shrinklab.errors import LabError
from shrinklab.evaluation import verdict
from shrinklab.evaluation.tasks import Task, require_fit
from shrinklab.records import now
from shrinklab.records.evaluation import Answer, Evaluation, EvaluationData
from shrinklab.records.model import Checkpoint, SourceModel
from shrinklab.runtime import device
from shrinklab.runtime.digests import fingerprint
from shrinklab.storage.workspace import Workspace


def require_made_from(checkpoint: Checkpoint, source: SourceModel) -> None:
    if checkpoint.base.digest != source.digest:
        raise LabError(
            f"{checkpoint.output_path} was made from {checkpoint.base.model_id}, and {source.model_id} holds other "
            "files. Set model_id to its base, or quantize these under another output_path."
        )


def evaluate(
    source: SourceModel,
    checkpoint: Checkpoint,
    heldout: tokens.HeldoutText,
    tasks: list[Task],
    config: VerdictConfig,
    workspace: Workspace,
) -> Evaluation:
    """Measure both models, one in memory at a time. A verdict that is not a pass is returned, not raised."""
    with workspace.step("Tokenizing the held-out text"):
        from shrinklab.evaluation import task_results
        from shrinklab.evaluation.cached_model import QUESTIONS, CachedModel
        from shrinklab.models import loading

        # One tokenizer for both models, so that they see the same tokens, BOS included.
        tokenizer = loading.load_tokenizer(source.path)
        loading.require_same_tokenizer(checkpoint.path, tokenizer)
        model_config = loading.load_config(source.path)
        rows = heldout.tokenize(tokenizer, model_config)
        require_fit(tasks, tokenizer, model_config)

    base = CachedModel("Base", source.path, source.digest, tokenizer, workspace)
    quantized = CachedModel("Quantized", checkpoint.path, checkpoint.digest, tokenizer, workspace)
    # vLLM has the GPU before this process loads a model. It starts with the checkpoint, which it is likelier to refuse.
    served = task_results.from_vllm([quantized, base], tasks)
    with base:
        reference, base_answers = base.reference(rows), base.answers()
        base_results = task_results.results(base, tasks, served)
    with quantized:
        closeness, answers = quantized.closeness(rows, reference), quantized.answers()
        results = task_results.results(quantized, tasks, served)
    engines = {task.name: served.engine(task) for task in tasks}

    limits = config.over(limits_for(checkpoint.plan, checkpoint.contents))
    scores = [
        score
        for task in tasks
        for score in verdict.compare(task.name, base_results[task.name], results[task.name], limits.max_score_drop)
    ]
    return Evaluation(
        output_path=checkpoint.output_path,
        created_at=now(),
        model_id=source.model_id,
        base=source.identity,
        plan=checkpoint.plan,
        bytes=checkpoint.bytes,
        base_bytes=source.bytes,
        engine=" and ".join(sorted(set(engines.values()))) or task_results.TRANSFORMERS,
        task_engines=engines,
        engine_fallback=served.fallback,
        device=device.name(),
        bos=tokens.bos_policy(tokenizer),
        base_reused=not base.computed,
        data=EvaluationData(
            heldout_data=heldout.source,
            heldout_digest=fingerprint(rows),
            task_digests={task.name: task.digest for task in tasks},
            checked_against=heldout.checked_against,
            rows_left_out=heldout.left_out,
        ),
        closeness=closeness,
        scores=scores,
        answers=[
            Answer(question=question, base=old, quantized=new)
            for question, old, new in zip(QUESTIONS, base_answers, answers, strict=True)
        ],
        verdict=verdict.judge(closeness, scores, limits, {task.name: task.available for task in tasks}),
        files=checkpoint.files,
    )
