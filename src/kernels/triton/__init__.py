"""The GPU back end: Triton kernels, their launches, and the self-test that checks them on each GPU."""
