"""The GPU backend: Triton kernels for every step of the forward and backward passes."""
