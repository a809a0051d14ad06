"""GPTQ in which each layer is fitted to the original model's outputs, as an llmcompressor modifier."""
