"""Presents a GGUF file as the config, tensors and tokenizer of a usual checkpoint."""
