"""The one door from tensors to compiled code: compiling a kernel, caching it, and packing its arguments."""

import hashlib
import pickle
import struct
from contextlib import suppress
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic
from torch import Tensor

from tversky_kernels.backends.cpu.simd.memory import Matrix
from tversky_kernels.backends.cpu.simd.openmp import QUERIES, parallel
from tversky_kernels.backends.cpu.simd.team import OPTIONS, Team, call_address
from tversky_kernels.backends.cpu.simd.tiles import INT32
from tversky_kernels.backends.primitives import CannotStart
from tversky_kernels.core.revision import REVISION
from tversky_kernels.core.values import accumulator

_ABSENT = 0, 0, 0


def _unpacker(arguments: list[Any]) -> Any:
    """An intrinsic that reads (team, *arguments) from the 8-byte words that `Kernel` packed."""
    packed = types.Tuple([numba.typeof(Team(0, 0, 0)), *arguments])

    @intrinsic
    def unpack(typing: Any, data: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = builder.load(builder.bitcast(args[0], context.get_value_type(packed).as_pointer()), align=1)
            for name, alone in ("member", 0), ("size", 1):
                field = Team._fields.index(name)
                answer = call_address(builder, builder.extract_value(values, [0, field]), INT32, INT32(alone))
                values = builder.insert_value(values, answer, [0, field])
            return values

        return packed(data), emit

    return unpack


def _entry(data: Any) -> None:
    body(*unpack(data))  # type: ignore[name-defined]  # noqa: F821


def _build(function: Any) -> None:
    try:
        function.compile()
    except (EOFError, pickle.UnpicklingError):  # a file in the cache was cut short
        function._cache.flush()
        function.compile()


class Kernel:
    """`kernel(threads, *args)`, compiled for each mix of dtypes at first use and cached on disk.

    Arguments are CPU tensors, None, integers, floats, and flat named tuples of integers and floats.
    None becomes an empty matrix of the dtype that the first tensor's sums accumulate in. Outputs are the
    backend's own and so contiguous; an input that is not is copied.
    """

    def __init__(self, body: Any) -> None:
        self.body = body
        self.launchers: dict[tuple[Any, ...], tuple[Any, CFunc]] = {}
        self.compiled: dict[str, CFunc] = {}

    def __call__(self, threads: int, *args: Any) -> None:
        words: list[Any] = list(QUERIES) if threads > 1 else [0, 0, 0]
        kinds: list[Any] = []
        for arg in args:
            if arg is None:
                words += _ABSENT
            elif isinstance(arg, Tensor):
                if not arg.is_contiguous():
                    return self(threads, *(x.contiguous() if isinstance(x, Tensor) else x for x in args))
                address, columns = arg.data_ptr(), arg.shape[-1]
                if address <= 8 * arg.storage_offset() or not arg.is_cpu:
                    raise ValueError(
                        f"a tensor of shape {list(arg.shape)} has no memory on the CPU: was its storage freed?"
                    )
                words += address, arg.numel() // columns, columns
                kinds.append(arg.dtype)
                continue
            else:
                words += arg if isinstance(arg, tuple) else (arg,)
            kinds.append(type(arg))
        key = tuple(kinds)
        if (launcher := self.launchers.get(key)) is None:
            layout = struct.Struct("".join("d" if isinstance(word, float) else "q" for word in words))
            launcher = self.launchers[key] = layout.pack, self._compile(args)
        pack, function = launcher
        if threads > 1:
            parallel(function.address, pack(*words), threads, 0)
        else:
            function.ctypes(pack(*words))

    def _compile(self, args: tuple[Any, ...]) -> CFunc:
        first = next(arg for arg in args if isinstance(arg, Tensor))
        absent = Matrix(accumulator(first.dtype))
        arguments = [
            absent if arg is None else Matrix(arg.dtype) if isinstance(arg, Tensor) else numba.typeof(arg)
            for arg in args
        ]
        digest = hashlib.sha256(f"{REVISION} {self.body.__qualname__} {arguments}".encode()).hexdigest()[:16]
        if digest not in self.compiled:
            entry = FunctionType(_entry.__code__, {**globals(), "body": self.body, "unpack": _unpacker(arguments)})
            entry.__qualname__ = f"{self.body.__name__}_{digest}"
            function = CFunc(entry, ((types.voidptr,), types.none), locals={}, options=OPTIONS)
            with suppress(RuntimeError):  # no folder is writable
                function.enable_caching()
            try:
                _build(function)
            except Exception as error:
                raise CannotStart(f"the 'cpu' backend cannot compile a kernel: {error}") from error
            self.compiled[digest] = function
        return self.compiled[digest]
