"""The helper package behind the shrinklab notebooks, commands and pipeline."""
