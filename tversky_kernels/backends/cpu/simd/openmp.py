"""PyTorch's own OpenMP threads. A second pool would compete with them, as they spin for a while after every op."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import torch

from tversky_kernels.core.torch_private import EXTENSION_FILE

# Below this many elementary steps, waking the other threads costs more than it saves.
PARALLEL_WORK = 1 << 15

_openmp = ctypes.CDLL(EXTENSION_FILE)
parallel: Any = getattr(_openmp, "GOMP_parallel", None)
# The addresses of the functions that tell a thread its number and its team's size, and make it wait.
QUERIES: tuple[Any, ...] = (0, 0, 0)
if parallel:
    parallel.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
    _functions = _openmp.omp_get_thread_num, _openmp.omp_get_num_threads, _openmp.GOMP_barrier
    QUERIES = tuple(ctypes.cast(function, ctypes.c_void_p).value for function in _functions)
if hasattr(_openmp, "omp_pause_resource_all") and hasattr(os, "register_at_fork"):
    # A forked child would wait for ever on its parent's threads. Released, they restart on demand in both.
    os.register_at_fork(before=lambda: _openmp.omp_pause_resource_all(1))


def threads_for(work: int) -> int:
    return torch.get_num_threads() if work >= PARALLEL_WORK and parallel else 1


def with_whole_team(call: Callable[[], torch.Tensor]) -> torch.Tensor:
    """oneDNN deals work to as many threads as it asks for, and leaves a share undone if OpenMP grants fewer."""
    if not parallel or (asked := torch.get_num_threads()) == 1:
        return call()
    dynamic, most = (
        _openmp.omp_get_dynamic(),
        _openmp.omp_get_thread_limit() if _openmp.omp_get_max_active_levels() else 1,
    )
    if not dynamic and most >= asked:
        return call()
    _openmp.omp_set_dynamic(0)
    _openmp.omp_set_num_threads(min(asked, most))
    try:
        return call()
    finally:
        _openmp.omp_set_dynamic(dynamic)
        _openmp.omp_set_num_threads(asked)
