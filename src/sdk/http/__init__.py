"""OpenAI's HTTP API, apart from how its bytes travel."""
