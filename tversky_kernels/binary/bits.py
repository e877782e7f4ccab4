"""Where pickles look for `Bits`."""

from tversky_kernels.core.bits import Bits as Bits
