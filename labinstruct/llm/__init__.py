"""Requests to language models: the client, its limits, and what it has used."""
