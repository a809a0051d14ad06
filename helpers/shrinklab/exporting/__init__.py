"""The export stage: a checkpoint in the file format of another runtime."""
