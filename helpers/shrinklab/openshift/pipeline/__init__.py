"""The Kubeflow pipeline: its steps, wiring, and the ways to run it."""
