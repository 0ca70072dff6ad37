"""Stored tensors, the formats of stored layers, and the matrices made from them."""
