"""The operators under the public functions: their autograd formulas, fake kernels and vmap rules."""
