"""The Python API. Each function splits the settings, fetches the inputs of its stage, runs it and reports progress."""
