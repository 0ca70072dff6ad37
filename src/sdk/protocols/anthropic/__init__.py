"""Anthropic's Messages API: a body becomes a request, and results become a message or its events."""
