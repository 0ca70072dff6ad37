"""A reply has parts: reasoning, content and calls. Each family of models spells them in its own way."""
