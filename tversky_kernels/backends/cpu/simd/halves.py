"""float16 on processors with no instruction for it, where LLVM would call a library that Numba does not link."""

from typing import Any

from llvmlite import ir

from tversky_kernels.backends.cpu.simd.tiles import INT32, constant

_SHIFT, _REBIAS = 13, 112 << 23  # the two formats differ by 13 bits of fraction, and by 112 in their exponents' bias
_INFINITY, _NAN, _LEAST_NORMAL = 0x7C00, 0x7E00, 0x0400
_ONE_HALF = 0x3F000000  # float32's steps above ½ are 2⁻²⁴, as float16's subnormals are


def to_single(b: Any, bits: Any) -> Any:
    """From vectors of 32-bit integers that hold the 16 bits."""
    floats = ir.VectorType(ir.FloatType(), bits.type.count)

    def word(value: int) -> Any:
        return constant(bits.type, value)

    size = b.and_(bits, word(0x7FFF))
    rebias = b.select(b.icmp_signed("<", size, word(_INFINITY)), word(_REBIAS), word(2 * _REBIAS))
    small = b.bitcast(b.fsub(b.bitcast(b.add(size, word(_ONE_HALF)), floats), constant(floats, 0.5)), bits.type)
    wide = b.select(b.icmp_signed("<", size, word(_LEAST_NORMAL)), small, b.add(b.shl(size, word(_SHIFT)), rebias))
    return b.bitcast(b.or_(wide, b.shl(b.xor(bits, size), word(16))), floats)


def from_single(b: Any, x: Any) -> Any:
    """Rounded to the nearest, ties to even."""
    words = ir.VectorType(INT32, x.type.count)

    def word(value: int) -> Any:
        return constant(words, value)

    bits = b.bitcast(x, words)
    size = b.and_(bits, word(0x7FFFFFFF))
    to_even = b.add(b.and_(b.lshr(size, word(_SHIFT)), word(1)), word((1 << _SHIFT - 1) - 1 - _REBIAS))
    narrow = b.ashr(b.add(size, to_even), word(_SHIFT))
    small = b.sub(b.bitcast(b.fadd(b.bitcast(size, x.type), constant(x.type, 0.5)), words), word(_ONE_HALF))
    narrow = b.select(b.icmp_signed("<", size, word((_LEAST_NORMAL << _SHIFT) + _REBIAS)), small, narrow)
    narrow = b.select(b.icmp_signed("<", narrow, word(_INFINITY)), narrow, word(_INFINITY))
    return b.or_(b.select(b.fcmp_unordered("uno", x, x), word(_NAN), narrow), b.lshr(b.xor(bits, size), word(16)))
