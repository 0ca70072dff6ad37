"""Jobs turn tokens into results: generation, scoring and pooling, with stops, structured output and tool calls."""
