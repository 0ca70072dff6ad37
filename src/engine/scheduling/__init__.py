"""What each step computes, and which blocks it uses. Nothing here does I/O."""
