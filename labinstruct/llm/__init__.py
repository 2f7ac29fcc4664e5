"""Requests to remote models: the chat client, retries, API keys, rate limits and usage."""
