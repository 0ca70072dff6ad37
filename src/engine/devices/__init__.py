"""What runs the steps: hardware, the memory plan, the runner, swap and shards."""
