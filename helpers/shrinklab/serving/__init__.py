"""The serve stage: a model server on this machine, and a client for any server with the OpenAI API."""
