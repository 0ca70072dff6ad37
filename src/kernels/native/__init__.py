"""The CPU back end: C++ in csrc/, behind a plain C interface."""
