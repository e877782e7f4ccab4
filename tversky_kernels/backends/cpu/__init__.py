"""The tuned CPU backend: PyTorch's fastest matrix product, and Numba kernels for the rest."""
