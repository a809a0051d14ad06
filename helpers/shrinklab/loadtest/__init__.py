"""The load-test stage: the prompts, the Locust master that sends them, and the figures derived from its records."""
