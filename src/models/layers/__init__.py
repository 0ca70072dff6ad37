"""The layers that architectures share. Each records the kernels for one rank's part of it."""
