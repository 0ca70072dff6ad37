"""This package parses a reply into reasoning, content and tool calls, in the format of each model family."""
