"""Memory for the CPU kernels to write to."""

import ctypes
import mmap
from functools import cache, lru_cache
from math import prod

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.core.torch_private import empty_strided_cpu
from tversky_kernels.core.values import accumulator

HUGE_PAGE = 1 << 21
_CPU = torch.device("cpu")


@lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(shape), tuple(max(1, prod(shape[axis + 1 :])) for axis in range(len(shape)))


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Large blocks come fresh from the system, and huge pages spare most of the faults of filling them."""
    sizes, strides = _layout(shape)
    out = empty_strided_cpu(sizes, strides, dtype)
    if out.nbytes >= 4 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -out.data_ptr() % HUGE_PAGE
        start, length = ctypes.c_void_p(out.data_ptr() + skipped), ctypes.c_size_t(out.nbytes - skipped)
        _libc().madvise(start, length, mmap.MADV_HUGEPAGE)
    return out


def scratch(shape: tuple[int, ...], dtype: type) -> Tensor:
    """Of a NumPy dtype, not aligned to a cache line."""
    return torch.from_numpy(np.empty(shape, dtype))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def scalar_rows(threads: int, dtype: torch.dtype) -> Tensor:
    """A row of the three scalars' gradients for each thread."""
    return torch.zeros(size=(threads, 3), dtype=accumulator(dtype), device=_CPU)
