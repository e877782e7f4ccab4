"""A Tversky projection that starts with a linear layer's outputs. docs/pretrained.md has the method."""

from tversky_kernels.matching.agreement import Agreement
from tversky_kernels.matching.linear import from_linear

__all__ = ["Agreement", "from_linear"]
