"""The evaluate stage: closeness to the base model, lm-eval tasks, and the verdict drawn from them."""
