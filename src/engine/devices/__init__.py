"""Plans memory for the hardware and runs steps on it, with swap and tensor parallelism."""
