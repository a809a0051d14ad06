"""Text for calibration, evaluation and load tests: finding it, reading it and tokenizing it."""
