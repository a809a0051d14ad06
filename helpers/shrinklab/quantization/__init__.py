"""Schemes, recipes, and the checks on what llmcompressor writes."""
