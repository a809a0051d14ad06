"""One module a stage. Each takes settings, writes files, and returns a JSON-ready record."""
