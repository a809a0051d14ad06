"""The notebook door: running the lessons, and their settings, widgets, exercises and props."""
