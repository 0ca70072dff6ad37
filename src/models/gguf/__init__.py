"""This package presents a GGUF file as the config, tensors and tokenizer of a Hugging Face checkpoint."""
