"""Searching for a recipe: one definition, run by Optuna or by Katib."""
