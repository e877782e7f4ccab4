"""Tversky's original model, on 0/1 vectors packed into bits."""

from tversky_kernels.binary.bits import Bits
from tversky_kernels.binary.functional import Hits, search, similarity, topk
from tversky_kernels.binary.packing import from_bytes, pack

__all__ = ["Bits", "Hits", "from_bytes", "pack", "search", "similarity", "topk"]
