"""The scheduler and the KV cache's bookkeeping decide what each step computes, in which blocks. They do no I/O."""
