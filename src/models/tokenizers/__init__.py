"""This package loads tokenizers and renders chat templates."""
