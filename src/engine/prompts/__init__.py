"""This package turns a request into a prompt: tokenization, chat templates, tools and output constraints."""
