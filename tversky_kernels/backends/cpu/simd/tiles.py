"""Register tiles for Numba: small grids of SIMD vectors, with broadcasting arithmetic.

Numba's auto-vectoriser cannot keep a block of accumulators in registers, so the kernels say so themselves.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_cast
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.polynomial import Chebyshev, Polynomial

_TRIPLE, _PROCESSOR, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_X86 = _TRIPLE.startswith("x86")
HAS_HALF = not _X86 or "+f16c" in _FEATURES  # conversions from and to float16
HAS_AVX2 = "+avx2" in _FEATURES and "+fma" in _FEATURES  # what the tiles are tuned for, with AVX-512
# AMD multiplies and adds pairs of bfloat16 at the rate of single floats. Intel has the instruction at a lower rate.
HAS_FAST_PAIRS = "+avx512bf16" in _FEATURES and _PROCESSOR.startswith("znver")
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32

INT32, INT64 = ir.IntType(32), ir.IntType(64)
ELEMENTS = {"f32": ir.FloatType(), "f64": ir.DoubleType(), "i32": INT32, "i64": INT64}
_NUMBERS = {"f32": types.float32, "f64": types.float64, "i32": types.int32, "i64": types.int64}
_FUSE = ("contract",)
# Series for eʳ. Interpolating (eʳ − 1)/r takes a term less than Taylor's does, and keeps e⁰ exact.
_INTERPOLATED: Any = Chebyshev.interpolate(lambda r: np.expm1(r) / r, 5, (-0.35, 0.35)).convert(kind=Polynomial)
_EXP_SINGLE, _EXP_DOUBLE = [1.0, *_INTERPOLATED.coef.tolist()], [1 / math.factorial(i) for i in range(14)]


class Tile(types.Type):
    """rows × columns vectors of `lanes` elements each. A mask remembers the element type that it was compared in."""

    def __init__(self, element: str, lanes: int, rows: int = 1, columns: int = 1, mask: bool = False) -> None:
        self.element, self.lanes, self.rows, self.columns, self.mask = element, lanes, rows, columns, mask
        super().__init__(f"Tile({element}x{lanes}, {rows}, {columns}, {mask})")

    @property
    def vector(self) -> Any:
        return ir.VectorType(ir.IntType(1) if self.mask else ELEMENTS[self.element], self.lanes)

    def unify(self, context: Any, other: Any) -> Any:
        return self if isinstance(other, types.Number) else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.rows * tile.columns))


def constant(vector: Any, value: Any) -> Any:
    return ir.Constant(vector, value if isinstance(value, list) else [value] * vector.count)


def shuffle(builder: Any, x: Any, y: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(x, y, constant(ir.VectorType(INT32, len(lanes)), list(lanes)))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT32(0))
    return shuffle(builder, first, first, [0] * lanes)


def call_llvm(builder: Any, name: str, vector: Any, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _number(context: Any, builder: Any, value: Any, source: Any, tile: Tile) -> Any:
    return splat(builder, context.cast(builder, value, source, _NUMBERS[tile.element]), tile.lanes)


@lower_cast(types.Number, Tile)
def _fill(context: Any, builder: Any, source: Any, tile: Tile, value: Any) -> Any:
    return cgutils.pack_array(builder, [_number(context, builder, value, source, tile)] * (tile.rows * tile.columns))


def _elementwise(function: Any, arity: int, emit: Callable[..., Any], mask: bool = False, mixed: Any = None) -> None:
    """Teach Numba `function` on tiles and numbers, as `emit` on each vector, or as `mixed` where one is a number."""

    def result(*args: Any) -> Tile | None:
        tiles = [arg for arg in args if isinstance(arg, Tile)]
        if not tiles:
            return None
        return Tile(tiles[0].element, tiles[0].lanes, max(t.rows for t in tiles), max(t.columns for t in tiles), mask)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out = signature.return_type

        def vectors(kind: Any, value: Any) -> list[Any]:
            if not isinstance(kind, Tile):
                return [_number(context, builder, value, kind, out)] * (out.rows * out.columns)
            own = cgutils.unpack_tuple(builder, value)
            grid = np.ndindex(out.rows, out.columns)
            return [own[row % kind.rows * kind.columns + column % kind.columns] for row, column in grid]

        operands = zip(*map(vectors, signature.args, args), strict=True)
        each = mixed if mixed and not all(isinstance(kind, Tile) for kind in signature.args) else emit
        return cgutils.pack_array(builder, [each(builder, *group) for group in operands])

    typer = (lambda x: result(x), lambda x, y: result(x, y), lambda x, y, z: result(x, y, z))[arity - 1]
    type_callable(function)(lambda context: typer)
    lower_builtin(function, Tile, *[types.Any] * (arity - 1))(lower)
    if arity == 2:
        lower_builtin(function, types.Number, Tile)(lower)


def _primitive(arity: int, emit: Callable[..., Any]) -> Any:
    def only_in_kernels() -> None: ...

    _elementwise(only_in_kernels, arity, emit)
    return only_in_kernels


def _bits(x: Any) -> Any:
    return ir.VectorType(INT32 if x.type.element == ELEMENTS["f32"] else INT64, x.type.count)


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    total = constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = builder.fadd(builder.fmul(total, x, flags=_FUSE), constant(x.type, coefficient), flags=_FUSE)
    return total


def _exp(builder: Any, x: Any) -> Any:
    """2ⁿ·eʳ, with |r| ≤ ½ log 2. Overflow gives infinity, and what would be subnormal gives 0."""
    single = x.type.element == ELEMENTS["f32"]
    fraction, bias = (23, 127) if single else (52, 1023)

    def number(value: float) -> Any:
        return constant(x.type, value)

    for comparison, limit in ("<", -bias * math.log(2)), (">", (bias + 1) * math.log(2)):
        x = builder.select(builder.fcmp_ordered(comparison, x, number(limit)), number(limit), x)
    # Adding this rounds x / log 2 to an integer, and leaves the exponent field of 2ⁿ in the low bits.
    shifter = number(1.5 * 2**fraction + bias)
    shifted = builder.fadd(builder.fmul(x, number(1 / math.log(2)), flags=_FUSE), shifter, flags=_FUSE)
    n = builder.fsub(shifted, shifter)
    for part_of_log_2 in 355 / 512, -2.1219444005469058e-4:
        x = builder.fsub(x, builder.fmul(n, number(part_of_log_2), flags=_FUSE), flags=_FUSE)
    bits = _bits(x)
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, bits), constant(bits, fraction)), x.type)
    terms, square = _EXP_SINGLE if single else _EXP_DOUBLE, builder.fmul(x, x)
    even, odd = (_polynomial(builder, square, terms[start::2]) for start in (0, 1))  # two short chains, not one long
    return builder.fmul(builder.fadd(builder.fmul(odd, x, flags=_FUSE), even, flags=_FUSE), power, flags=_FUSE)


def _log_near_one(builder: Any, x: Any) -> Any:
    """2·atanh((x − 1)/(x + 1)), accurate for x in [½, 2]."""
    one, terms = constant(x.type, 1.0), 8 if x.type.element == ELEMENTS["f32"] else 17
    s = builder.fdiv(builder.fsub(x, one), builder.fadd(x, one))
    return builder.fmul(s, _polynomial(builder, builder.fmul(s, s), [2 / (2 * i + 1) for i in range(terms)]))


def _add(builder: Any, x: Any, y: Any) -> Any:
    return builder.add(x, y) if isinstance(x.type.element, ir.IntType) else builder.fadd(x, y, flags=_FUSE)


def _subtract(builder: Any, x: Any, y: Any) -> Any:
    return builder.sub(x, y) if isinstance(x.type.element, ir.IntType) else builder.fsub(x, y, flags=_FUSE)


def _relu(builder: Any, x: Any) -> Any:
    zero = constant(x.type, 0.0)
    return builder.select(builder.fcmp_ordered("<", x, zero), zero, x)  # this way round, a NaN stays


def _least_strength(builder: Any, x: Any, y: Any) -> Any:
    """Floats that are not negative order as their bits do, and an integer minimum leaves the adders free."""
    bits = _bits(x)
    return builder.bitcast(call_llvm(builder, "smin", bits, bits, *(builder.bitcast(v, bits) for v in (x, y))), x.type)


def _below(builder: Any, x: Any, y: Any) -> Any:
    """AVX-512 maps the class of y − x to 0, ½ or 1 in one instruction, at twice the rate of two comparisons."""
    gap, bits = builder.fsub(y, x), _bits(x)
    table = 0xA8A8AB88  # a digit for each class, from +, −, +∞, −∞, 1 and 0 down to the NaNs: A is 1, B is ½, 8 is 0
    args = gap, gap, constant(bits, table), INT32(0), ir.IntType(bits.count)(-1), INT32(4)
    name = f"llvm.x86.avx512.mask.fixupimm.{'ps' if bits.count == 16 else 'pd'}.512"
    signature = ir.FunctionType(x.type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _of_three_bits(table: int, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """AVX-512 has any function of three bits as one instruction, which LLVM does not find where two share a term."""

    def emit(builder: Any, x: Any, y: Any, z: Any) -> Any:
        signature = ir.FunctionType(x.type, [x.type] * 3 + [INT32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512.pternlog.d.512")
        return builder.call(function, [x, y, z, INT32(table)])

    return emit if VECTOR_BYTES == 64 else otherwise


def _pair(builder: Any, low: Any, high: Any) -> Any:
    bits = _bits(low)
    low_half = builder.lshr(builder.bitcast(low, bits), constant(bits, 16))
    return builder.bitcast(builder.or_(low_half, builder.bitcast(high, bits)), low.type)


def _add_pair_products(builder: Any, total: Any, x: Any, y: Any) -> Any:
    bits = _bits(x)
    signature = ir.FunctionType(total.type, [total.type, bits, bits])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
    return builder.call(function, [total, builder.bitcast(x, bits), builder.bitcast(y, bits)])


def _unary(name: str) -> Callable[..., Any]:
    return lambda builder, x: call_llvm(builder, name, x.type, x.type, x)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, x, y: builder.fcmp_ordered(sign, x, y)


_elementwise(operator.add, 2, _add)
_elementwise(operator.iadd, 2, _add)
_elementwise(operator.sub, 2, _subtract)
# A product with a number is never fused, so that a score rounds alike in every kernel that computes it.
_elementwise(operator.mul, 2, lambda builder, x, y: builder.fmul(x, y, flags=_FUSE), mixed=ir.IRBuilder.fmul)
_elementwise(operator.truediv, 2, lambda builder, x, y: builder.fdiv(x, y))
_elementwise(operator.neg, 1, lambda builder, x: builder.fneg(x))
_elementwise(operator.and_, 2, lambda builder, x, y: builder.and_(x, y))
_elementwise(operator.xor, 2, lambda builder, x, y: builder.xor(x, y))
_elementwise(operator.invert, 1, lambda builder, x: builder.not_(x))
_elementwise(operator.lshift, 2, lambda builder, x, y: builder.shl(x, y))
_elementwise(operator.rshift, 2, lambda builder, x, y: builder.ashr(x, y))
_elementwise(abs, 1, _unary("fabs"))
for _function, _sign in (operator.lt, "<"), (operator.le, "<="), (operator.gt, ">"), (operator.eq, "=="):
    _elementwise(_function, 2, _comparison(_sign), mask=True)

where = _primitive(3, lambda builder, mask, x, y: builder.select(mask, x, y))
minimum = _primitive(2, _least_strength)
relu = _primitive(1, _relu)
sqrt = _primitive(1, _unary("sqrt"))
exp = _primitive(1, _exp)
log_near_one = _primitive(1, _log_near_one)
popcount = _primitive(1, _unary("ctpop"))
as_single = _primitive(1, lambda b, x: b.fpext(b.fptrunc(x, ir.VectorType(ELEMENTS["f32"], x.type.count)), x.type))
# Two values that bfloat16 holds exactly, in the bits of one float; and a sum, plus the dot product of two such pairs.
pair, add_pair_products = _primitive(2, _pair), _primitive(3, _add_pair_products)
# The sum and the carry of three bits, for each bit of 32-bit lanes.
parity = _primitive(3, _of_three_bits(0x96, lambda b, x, y, z: b.xor(b.xor(x, y), z)))
majority = _primitive(3, _of_three_bits(0xE8, lambda b, x, y, z: b.or_(b.and_(x, y), b.and_(b.xor(x, y), z))))

# A kernel cannot raise, so a code that `make_settings` let through by mistake spoils every result.
unknown = _primitive(2, lambda builder, like, code: constant(like.type, math.nan))

FOR_FORMULAS = {"unknown": unknown, "divide": operator.truediv}
FOR_FORMULAS |= {"exp": exp, "log": log_near_one, "minimum": minimum, "relu": relu, "sqrt": sqrt, "where": where}
if VECTOR_BYTES == 64:
    FOR_FORMULAS["below"] = _primitive(2, _below)


@intrinsic
def across(typing: Any, tile: Any) -> Any:
    """A column of vectors as a row, to broadcast against another column."""
    return Tile(tile.element, tile.lanes, 1, tile.rows)(tile), lambda context, builder, signature, args: args[0]


@intrinsic
def lane_sums(typing: Any, tile: Any) -> Any:
    """Each vector's sum, as a tile with one vector a row and one lane for each column."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, args[0])
        even, odd = range(0, 2 * tile.lanes, 2), range(1, 2 * tile.lanes, 2)
        for _ in range(tile.lanes.bit_length() - 1):
            pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
            vectors = [_add(builder, shuffle(builder, x, y, even), shuffle(builder, x, y, odd)) for x, y in pairs]
        starts = [divmod(row * tile.columns, tile.lanes) for row in range(tile.rows)]
        rows = [shuffle(builder, vectors[v], vectors[v], range(lane, lane + tile.columns)) for v, lane in starts]
        return cgutils.pack_array(builder, rows)

    return Tile(tile.element, tile.columns, tile.rows)(tile), emit


@intrinsic
def first(typing: Any, tile: Any) -> Any:
    """The first lane, as a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(builder.extract_value(args[0], 0), INT32(0))

    return _NUMBERS[tile.element](tile), emit


@intrinsic
def true_lanes(typing: Any, mask: Any) -> Any:
    """A mask as the bits of an integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(builder.extract_value(args[0], 0), ir.IntType(mask.lanes)), INT64)

    return types.int64(mask), emit


@intrinsic
def nonzero_lanes(typing: Any, tile: Any) -> Any:
    """Which of at most 64 integer lanes, over all the tile's vectors, are not 0, as the bits of an integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = INT64(0)
        for number, vector in enumerate(cgutils.unpack_tuple(builder, args[0])):
            own = builder.bitcast(builder.icmp_signed("!=", vector, vector.type(None)), ir.IntType(tile.lanes))
            bits = builder.or_(bits, builder.shl(builder.zext(own, INT64), INT64(number * tile.lanes)))
        return bits

    return types.int64(tile), emit


@intrinsic
def any_bit(typing: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        merged = reduce(builder.or_, cgutils.unpack_tuple(builder, args[0]))
        lanes = builder.bitcast(builder.icmp_signed("!=", merged, merged.type(None)), ir.IntType(tile.lanes))
        return cgutils.is_not_null(builder, lanes)

    return types.boolean(tile), emit


@intrinsic
def lanes_of_bits(typing: Any, bits: Any, like: Any) -> Any:
    """The low bits of an integer as a mask for a row of vectors."""
    mask, count = Tile(like.element, like.lanes, 1, like.columns, mask=True), like.lanes * like.columns

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = builder.bitcast(builder.trunc(args[0], ir.IntType(count)), ir.VectorType(ir.IntType(1), count))
        parts = [range(start, start + like.lanes) for start in range(0, count, like.lanes)]
        return cgutils.pack_array(builder, [shuffle(builder, whole, whole, part) for part in parts])

    return mask(types.int64, like), emit


def _from_integers(element: str) -> Any:
    @intrinsic
    def convert(typing: Any, tile: Any) -> Any:
        out = Tile(element, tile.lanes)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return cgutils.pack_array(builder, [builder.sitofp(builder.extract_value(args[0], 0), out.vector)])

        return out(tile), emit

    return convert


to_single, to_double = _from_integers("f32"), _from_integers("f64")
