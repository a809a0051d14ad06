"""Serving a model: on KServe, or on this machine."""
