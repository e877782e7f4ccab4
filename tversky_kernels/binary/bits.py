"""Where pickles look for `Bits`."""

from tversky_kernels.core.bits import Bits as Bits
from tversky_kernels.core.bits import SparseBits as SparseBits
