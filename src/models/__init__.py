"""This package reads checkpoints, and defines the architectures that turn them into recordings of ops."""
