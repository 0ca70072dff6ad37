"""Tokens become results: generation and scoring, with their stops, grammars and replies."""
