"""Records as tables, figures and an HTML report, for every door. No stage imports this."""
