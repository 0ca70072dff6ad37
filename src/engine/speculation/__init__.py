"""Speculative decoding: the sources of draft tokens, and the measurements that decide when drafting pays."""
