"""Jobs that draw on several stages: the environment check, and the search for a recipe."""
