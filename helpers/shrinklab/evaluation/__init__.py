"""Closeness, lm-eval tasks, and the verdict drawn from them."""
