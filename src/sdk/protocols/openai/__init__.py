"""This package translates OpenAI's API, for the HTTP router and for batch files."""
