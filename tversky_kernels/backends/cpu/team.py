"""Compiling Numba kernels, and running them on PyTorch's own OpenMP threads.

A second thread pool would compete with those threads, which spin for a while after every PyTorch op. A kernel is
`body(team, *args)`: each thread runs it, takes its `share` of the work, and meets the others at `wait`.
"""

import ctypes
import hashlib
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from tversky_kernels import formulas, plan
from tversky_kernels.backends.base import accumulator
from tversky_kernels.backends.cpu.memory import Matrix
from tversky_kernels.backends.cpu.tiles import INT32, INT64

# Below this many elementary steps, waking the other threads costs more than it saves.
PARALLEL_WORK = 1 << 15

_OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined: Callable[..., Any] = register_jitable(**_OPTIONS, forceinline=True)

# Numba's cache only notices a change in the file of the function that it compiled.
_SOURCES = sorted([*Path(__file__).parent.glob("*.py"), Path(formulas.__file__), Path(plan.__file__)])
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

_openmp = ctypes.CDLL(torch._C.__file__)
_THREADED = hasattr(_openmp, "GOMP_parallel")
_QUERIES: tuple[Any, ...] = (0, 0, 0)
if _THREADED:
    _openmp.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
    _functions = _openmp.omp_get_thread_num, _openmp.omp_get_num_threads, _openmp.GOMP_barrier
    _QUERIES = tuple(ctypes.cast(function, ctypes.c_void_p).value for function in _functions)
if hasattr(_openmp, "omp_pause_resource_all") and hasattr(os, "register_at_fork"):
    # A forked child would wait for ever on its parent's threads. Released, they restart on demand in both.
    os.register_at_fork(before=lambda: _openmp.omp_pause_resource_all(1))


def routine(function: Any) -> Any:
    # Cached code links by name, so closures of one function that were compiled in different processes would collide.
    captured = (cell.cell_contents for cell in function.__closure__ or ())
    function.__qualname__ += "".join(f"_{getattr(value, '__qualname__', value)}" for value in captured)
    return register_jitable(**_OPTIONS)(function)


class Team(NamedTuple):
    member: int
    size: int
    barrier: int


def threads_for(work: int) -> int:
    return torch.get_num_threads() if work >= PARALLEL_WORK and _THREADED else 1


@inlined
def groups(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def share(team: Team, count: int) -> range:
    return range(count * team.member // team.size, count * (team.member + 1) // team.size)


def _call_address(builder: Any, address: Any, returns: Any, otherwise: Any = None) -> Any:
    """Call a C function of no arguments, unless its address is 0."""
    result = otherwise and cgutils.alloca_once_value(builder, otherwise)
    with builder.if_then(cgutils.is_not_null(builder, address)):
        value = builder.call(builder.inttoptr(address, ir.FunctionType(returns, []).as_pointer()), [])
        if result:
            builder.store(value, result)
    return result and builder.sext(builder.load(result), INT64)


@intrinsic
def wait(typing: Any, team: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _call_address(builder, builder.extract_value(args[0], 2), ir.VoidType())

    return types.none(team), emit


def _unpacker(arguments: list[Any]) -> Any:
    """An intrinsic that reads (team, *arguments) from the 8-byte words that `Kernel` packed."""
    packed = types.Tuple([numba.typeof(Team(0, 0, 0)), *arguments])

    @intrinsic
    def unpack(typing: Any, data: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = builder.load(builder.bitcast(args[0], context.get_value_type(packed).as_pointer()), align=1)
            for field, alone in (0, 0), (1, 1):
                answer = _call_address(builder, builder.extract_value(values, [0, field]), INT32, INT32(alone))
                values = builder.insert_value(values, answer, [0, field])
            return values

        return packed(data), emit

    return unpack


def _entry(data: Any) -> None:
    body(*unpack(data))  # type: ignore[name-defined]  # noqa: F821


class Kernel:
    """`kernel(threads, *args)`, compiled for each mix of dtypes at first use and cached on disk.

    Arguments are contiguous CPU tensors, None, integers, floats, and flat named tuples of integers and floats.
    None becomes an empty matrix of the dtype that the first tensor's sums accumulate in.
    """

    def __init__(self, body: Any) -> None:
        self.body = body
        self.launchers: dict[tuple[Any, ...], tuple[Any, CFunc]] = {}
        self.compiled: dict[str, CFunc] = {}

    def __call__(self, threads: int, *args: Any) -> None:
        words: list[Any] = list(_QUERIES) if threads > 1 else [0, 0, 0]
        kinds: list[Any] = []
        for arg in args:
            if isinstance(arg, Tensor):
                columns = arg.shape[-1]
                words += arg.data_ptr(), arg.numel() // columns, columns
                kinds.append(arg.dtype)
                continue
            words += (0, 0, 0) if arg is None else arg if isinstance(arg, tuple) else (arg,)
            kinds.append(type(arg))
        key = tuple(kinds)
        if (launcher := self.launchers.get(key)) is None:
            layout = struct.Struct("".join("d" if isinstance(word, float) else "q" for word in words))
            launcher = self.launchers[key] = layout.pack, self._compile(args)
        pack, function = launcher
        if threads > 1:
            _openmp.GOMP_parallel(function.address, pack(*words), threads, 0)
        else:
            function.ctypes(pack(*words))

    def _compile(self, args: tuple[Any, ...]) -> CFunc:
        first = next(arg for arg in args if isinstance(arg, Tensor))
        absent = Matrix(accumulator(first.dtype))
        arguments = [
            absent if arg is None else Matrix(arg.dtype) if isinstance(arg, Tensor) else numba.typeof(arg)
            for arg in args
        ]
        digest = hashlib.sha256(f"{_VERSION} {self.body.__qualname__} {arguments}".encode()).hexdigest()[:16]
        if digest not in self.compiled:
            entry = FunctionType(_entry.__code__, {**globals(), "body": self.body, "unpack": _unpacker(arguments)})
            entry.__qualname__ = f"{self.body.__name__}_{digest}"
            function = CFunc(entry, ((types.voidptr,), types.none), locals={}, options=_OPTIONS)
            with suppress(RuntimeError):  # no folder is writable
                function.enable_caching()
            function.compile()
            self.compiled[digest] = function
        return self.compiled[digest]
