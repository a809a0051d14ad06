"""Compare a quantized model with its base, and give a verdict on those very files."""

from pathlib import Path

from shrinklab.core import checkpoint, tokens
from shrinklab.core.errors import LabError
from shrinklab.core.progress import step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, fingerprint
from shrinklab.evaluation import tasks, verdict
from shrinklab.quantization.made import open_made
from shrinklab.stages.download import download
from shrinklab.storage.data import with_local_data
from shrinklab.storage.whereabouts import announce


def evaluate(settings: Settings) -> Record:
    """A failing verdict is returned, not raised, so that the model can still be stored. See `require_pass`."""
    workspace, name = Workspace(settings.workspace), settings.output_path
    with workspace.lock(name):
        made, base = open_made(settings, workspace), download(settings)
        if made.provenance["base"]["digest"] != base["digest"]:
            raise LabError(
                f"{name} was made from {made.provenance['base']['model_id']}, and {settings.model_id} holds other "
                "files. Set model_id to its base, or quantize again."
            )
        with step("Reading the held-out text and the tasks", workspace):
            from transformers import AutoConfig

            from shrinklab.core import models
            from shrinklab.evaluation import scorer, subject

            # One tokenizer for both models, so that they see the same tokens, BOS included.
            tokenizer = models.load_tokenizer(Path(base["path"]))
            models.require_same_tokenizer(made.folder, tokenizer)
            settings = with_local_data(settings)
            rows = tokens.heldout_rows(settings, tokenizer, AutoConfig.from_pretrained(base["path"], **models.SAFELY))
            loaded = {task: tasks.load(task, settings) for task in settings.tasks}

        before = subject.Subject("Base", Path(base["path"]), base["digest"], tokenizer, workspace)
        reference, base_answers, base_scores = before.reference(rows), before.answers(), before.scores(loaded, settings)
        before.unload()
        after = subject.Subject("Quantized", made.folder, fingerprint(made.files), tokenizer, workspace)
        closeness, answers, scores = after.closeness(rows, reference), after.answers(), after.scores(loaded, settings)
        after.unload()

        plan = made.provenance["plan"]
        limits = verdict.limits(settings, plan["quantization_type"])
        compared = [
            row for t in loaded for row in verdict.compare(t, base_scores[t], scores[t], limits["max_score_drop"])
        ]
        record = {
            "output_path": name,
            "model_id": base["model_id"],
            "plan": plan,
            "bytes": sum(tensor.bytes for tensor in checkpoint.tensors(made.folder)),
            "base_bytes": base["bytes"],
            "engine": scorer.engine(),
            "bos": tokens.bos_policy(tokenizer),
            "base_reused": not before.computed,
            "closeness": closeness,
            "scores": compared,
            "answers": [
                {"question": question, "base": old, "quantized": new}
                for question, old, new in zip(subject.QUESTIONS, base_answers, answers, strict=True)
            ],
            "verdict": verdict.judge(closeness, compared, limits),
            "files": made.files,
        }
        announce(settings, "evaluate", record["verdict"])
        return workspace.save(name, "evaluate", record)
