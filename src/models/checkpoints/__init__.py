"""This package reads stored tensors in each quantization format, and builds the kernels' matrices from them."""
