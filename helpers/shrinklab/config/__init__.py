"""Settings: the small config objects that stages take, the table of schemes, and how an entry point loads them."""
