"""What the notebooks show and ask. No stage imports this."""
