"""Where pickles look for `Bits`."""

from tversky_kernels.core.bits import Bits

Bits.__module__ = __name__
