"""Talking to a Kubernetes cluster."""
