"""What users touch: the engines, streams, bulk calls, prompts and the command line."""
