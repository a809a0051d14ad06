"""Tables, figures and an HTML page, made from records."""
