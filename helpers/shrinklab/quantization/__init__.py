"""The quantize stage: planning a recipe, running llmcompressor, and saving and reopening the checkpoint."""
