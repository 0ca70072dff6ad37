"""A real engine whose replies come from a script."""
