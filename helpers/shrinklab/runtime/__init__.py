"""The machine that the kit runs on: its device and arithmetic, child processes, progress output and file digests."""
