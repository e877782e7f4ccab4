"""Tversky's original model, on 0/1 vectors and sets."""

from tversky_kernels.binary.bits import Bits, SparseBits
from tversky_kernels.binary.fps import read_fps, write_fps
from tversky_kernels.binary.functional import neighbors, search, similarity, topk
from tversky_kernels.binary.hits import Hits
from tversky_kernels.binary.packing import from_bytes, pack
from tversky_kernels.binary.sets import from_indices

__all__ = [
    "Bits",
    "Hits",
    "SparseBits",
    "from_bytes",
    "from_indices",
    "neighbors",
    "pack",
    "read_fps",
    "search",
    "similarity",
    "topk",
    "write_fps",
]
