"""The engine's threads: loading, the step loop, sleep, and the KV cache's size."""
