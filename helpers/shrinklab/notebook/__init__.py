"""The notebook entry point: running lessons with papermill, and their parameters, widgets, exercises and examples."""
