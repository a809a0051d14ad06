"""Commands for maintainers, which rewrite files that are committed."""
