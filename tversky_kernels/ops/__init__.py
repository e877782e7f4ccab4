"""The operators under the public functions: their checks, autograd formulas, fake kernels and vmap rules."""

from tversky_kernels.ops import released as released
