"""A kernel is `body(team, *args)`: each thread takes its `share` of the work, and meets the others at `wait`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from tversky_kernels.backends.cpu.simd.tiles import INT64

OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined: Callable[..., Any] = register_jitable(**OPTIONS, forceinline=True)


def routine(function: Any) -> Any:
    # Cached code links by name, so closures of one function that were compiled in different processes would collide.
    captured = (cell.cell_contents for cell in function.__closure__ or ())
    function.__qualname__ += "".join(f"_{getattr(value, '__qualname__', value)}" for value in captured)
    return register_jitable(**OPTIONS)(function)


class Team(NamedTuple):
    member: int
    size: int
    barrier: int


@inlined
def groups(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def share(team: Team, count: int) -> range:
    return range(count * team.member // team.size, count * (team.member + 1) // team.size)


def call_address(builder: Any, address: Any, returns: Any, otherwise: Any = None) -> Any:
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
        call_address(builder, builder.extract_value(args[0], Team._fields.index("barrier")), ir.VoidType())

    return types.none(team), emit
