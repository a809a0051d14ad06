"""vLLM's command-line options for a model and a card, for a local server and for an InferenceService alike."""

from shrinklab.records import JsonObject

MAX_CONTEXT = 4096


def options(model_config: JsonObject, gpus: int, capability: tuple[int, int] | None) -> list[str]:
    """Return options for a model with this config.json, on `gpus` cards of this compute capability, if it is known."""
    return [f"--max-model-len={MAX_CONTEXT}"]
