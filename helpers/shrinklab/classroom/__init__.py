"""The instructor's commands: rosters, planning a class, prefetching, status and reset."""
