"""`shrinklab.export`."""

from pathlib import Path
from typing import Any

from shrinklab.api import verdicts
from shrinklab.api.checkpoints import matching_checkpoint
from shrinklab.api.common import begin
from shrinklab.config.settings import Settings
from shrinklab.exporting import stage
from shrinklab.records.storage import Export


def export(file: str | Path, settings: Settings | None = None, /, **keywords: Any) -> Export:
    """Write the quantized model as a .gguf file, which llama.cpp, Ollama and LM Studio read, and say its verdict."""
    settings, workspace = begin(settings, keywords)
    with workspace.lock(settings.output_path):
        checkpoint = matching_checkpoint(settings, workspace)
        verdict = verdicts.say_verdict(settings, checkpoint, workspace)
    return stage.export(checkpoint, Path(file).expanduser(), workspace).replace(verdict=verdict)
