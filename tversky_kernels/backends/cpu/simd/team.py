"""A kernel is `body(team, *args)`: each thread takes its `share` of the work, and meets the others at `wait`."""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin

from tversky_kernels.backends.cpu.simd.tiles import INT64

OPTIONS = {"error_model": "numpy", "_nrt": False}


class _ForLinking(JITCodeLibrary):
    """Numba would optimise a routine and make machine code of it, and do both again for each of its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def routine(function: Any, inline: bool = False) -> Any:
    """Let kernels call a function, with positional arguments."""
    # Cached code links by name, so closures of one function that were compiled in different processes would collide.
    captured = (cell.cell_contents for cell in function.__closure__ or ())
    function.__qualname__ += "".join(f"_{getattr(value, '__qualname__', value)}" for value in captured)

    @cache
    def compiled(arguments: tuple[Any, ...]) -> Any:
        flags, target = Flags(), cpu_target.target_context
        cpu_target.options.parse_as_flags(flags, OPTIONS | {"nopython": True, "forceinline": inline})
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        library = _ForLinking(target.codegen(), function.__name__)
        return compile_extra(cpu_target.typing_context, target, function, arguments, None, flags, {}, library)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return compiled(tuple(map(types.unliteral, arguments))).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = compiled(signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, args)

    infer_global(function, types.Function(Typing))
    return function


def inlined(function: Any) -> Any:
    return routine(function, inline=True)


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
