"""Checkpoints, and the architectures that turn them into recordings of kernel calls."""
