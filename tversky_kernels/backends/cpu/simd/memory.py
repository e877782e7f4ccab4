"""Tensors as Numba kernels see them, and the moves between memory and register tiles.

A load gives zeros past the last column and repeats the last row, and a store skips both, so kernels have no edge code.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, make_attribute_wrapper, models, register_model

from tversky_kernels.backends.cpu.simd import halves
from tversky_kernels.backends.cpu.simd.tiles import (
    ELEMENTS,
    HAS_HALF,
    INT32,
    INT64,
    VECTOR_BYTES,
    Tile,
    call_llvm,
    constant,
    shuffle,
    splat,
)
from tversky_kernels.core.values import accumulator

_INT16 = ir.IntType(16)
# For each dtype, its type in memory and its element in registers.
_FORMATS = {
    torch.float64: (ELEMENTS["f64"], "f64"),
    torch.float32: (ELEMENTS["f32"], "f32"),
    torch.float16: (_INT16, "f32"),
    torch.bfloat16: (_INT16, "f32"),
    torch.uint8: (ir.IntType(8), "f32"),  # a store rounds down
    torch.int32: (INT32, "i32"),
    torch.int64: (INT64, "i64"),
}


class Matrix(types.Type):
    """A contiguous tensor with its leading axes flattened. `address` is 0 where the caller passed None."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.format = dtype
        self.element = _FORMATS[dtype][1]
        self.lanes = VECTOR_BYTES * 8 // int(self.element[1:])
        super().__init__(f"Matrix({dtype})")

    @property
    def stored(self) -> Any:
        return _FORMATS[self.format][0]


@register_model(Matrix)
class _MatrixModel(models.StructModel):
    def __init__(self, manager: Any, matrix: Matrix) -> None:
        super().__init__(manager, matrix, [(name, types.int64) for name in ("address", "rows", "columns")])


for _name in "address", "rows", "columns":
    make_attribute_wrapper(Matrix, _name, _name)


def _to_registers(builder: Any, matrix: Matrix, vector: Any) -> Any:
    lanes = vector.type.count
    floats, words = ir.VectorType(ELEMENTS["f32"], lanes), ir.VectorType(INT32, lanes)
    if matrix.format == torch.uint8:
        return builder.sitofp(builder.zext(vector, words), floats)
    if matrix.format == torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(vector, words), constant(words, 16)), floats)
    if matrix.format == torch.float16 and not HAS_HALF:
        return halves.to_single(builder, builder.zext(vector, words))
    if matrix.format == torch.float16:
        return builder.fpext(builder.bitcast(vector, ir.VectorType(ir.HalfType(), lanes)), floats)
    return vector


def _to_memory(builder: Any, matrix: Matrix, vector: Any) -> Any:
    lanes = vector.type.count
    stored, words = ir.VectorType(matrix.stored, lanes), ir.VectorType(INT32, lanes)
    if matrix.format == torch.uint8:
        return builder.trunc(builder.fptosi(vector, words), stored)
    if matrix.format == torch.bfloat16:
        bits, half = builder.bitcast(vector, words), constant(words, 16)
        to_even = builder.add(builder.and_(builder.lshr(bits, half), constant(words, 1)), constant(words, 0x7FFF))
        rounded = builder.trunc(builder.lshr(builder.add(bits, to_even), half), stored)
        return builder.select(builder.fcmp_unordered("uno", vector, vector), constant(stored, 0x7FC0), rounded)
    if matrix.format == torch.float16 and not HAS_HALF:
        return builder.trunc(halves.from_single(builder, vector), stored)
    if matrix.format == torch.float16:
        return builder.bitcast(builder.fptrunc(vector, ir.VectorType(ir.HalfType(), lanes)), stored)
    return vector if vector.type == stored else builder.fptrunc(vector, stored)


class _Access:
    """The addresses and masks of a tile whose corner is at (row, column)."""

    def __init__(self, builder: Any, matrix: Matrix, tile: Tile, args: Any) -> None:
        self.builder, self.tile, self.row, self.column = builder, tile, args[1], args[2]
        address, self.rows, self.columns = cgutils.unpack_tuple(builder, args[0], 3)
        self.base = builder.inttoptr(address, matrix.stored.as_pointer())
        self.vector = ir.VectorType(matrix.stored, tile.lanes)
        self.room = builder.sub(self.columns, self.column)
        self.fits = builder.icmp_signed(">=", self.room, INT64(tile.columns * tile.lanes))

    def has_row(self, row: int) -> Any:
        return self.builder.icmp_signed("<", self.builder.add(self.row, INT64(row)), self.rows)

    def pointers(self, row: int) -> list[Any]:
        b = self.builder
        index = (
            b.select(self.has_row(row), b.add(self.row, INT64(row)), b.sub(self.rows, INT64(1))) if row else self.row
        )
        start = b.gep(b.gep(self.base, [b.mul(index, self.columns)]), [self.column])
        offsets = range(0, self.tile.columns * self.tile.lanes, self.tile.lanes)
        return [b.bitcast(b.gep(start, [INT64(offset)]), self.vector.as_pointer()) for offset in offsets]

    def masks(self) -> list[Any]:
        lanes = self.tile.lanes
        room = splat(self.builder, self.builder.trunc(self.room, INT32), lanes)
        positions = (list(range(column * lanes, (column + 1) * lanes)) for column in range(self.tile.columns))
        return [self.builder.icmp_signed("<", constant(room.type, position), room) for position in positions]


def _load(matrix: Matrix, tile: Tile) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        access = _Access(builder, matrix, tile, args)
        vector, pointers = access.vector, [pointer for row in range(tile.rows) for pointer in access.pointers(row)]
        slots = [cgutils.alloca_once(builder, vector) for _ in pointers]
        with builder.if_else(access.fits, likely=True) as (whole, edge):
            with whole:
                for pointer, slot in zip(pointers, slots, strict=True):
                    builder.store(builder.load(pointer, align=1), slot)
            with edge:
                for pointer, slot, mask in zip(pointers, slots, access.masks() * tile.rows, strict=True):
                    builder.store(
                        call_llvm(builder, "masked.load", vector, vector, pointer, INT32(1), mask, vector(None)), slot
                    )
        return cgutils.pack_array(builder, [_to_registers(builder, matrix, builder.load(slot)) for slot in slots])

    return emit


@intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """One vector along a row."""
    tile = Tile(matrix.element, matrix.lanes)
    return tile(matrix, types.int64, types.int64), _load(matrix, tile)


@intrinsic(prefer_literal=True)
def load_block(typing: Any, matrix: Any, row: Any, column: Any, rows: Any, vectors: Any) -> Any:
    """`vectors` vectors along each of `rows` rows. Both are constants."""
    tile = Tile(matrix.element, matrix.lanes, rows.literal_value, vectors.literal_value)
    return tile(matrix, types.int64, types.int64, rows, vectors), _load(matrix, tile)


@intrinsic
def load_transposed(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """The square of `lanes` × `lanes` elements with its corner there, a vector for each of its columns."""
    size, tile = matrix.lanes, Tile(matrix.element, matrix.lanes, matrix.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, _load(matrix, tile)(context, builder, signature, args))
        zipped = [lane // 2 + lane % 2 * size for lane in range(2 * size)]
        for _ in range(size.bit_length() - 1):
            pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
            vectors = [shuffle(builder, x, y, half) for x, y in pairs for half in (zipped[:size], zipped[size:])]
        return cgutils.pack_array(builder, vectors)

    return tile(matrix, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def load_repeated(typing: Any, matrix: Any, start: Any, stride: Any, last: Any, rows: Any) -> Any:
    """A column of vectors, each filled with the one element at flat index start + min(row, last)·stride."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        base = builder.gep(builder.inttoptr(builder.extract_value(args[0], 0), matrix.stored.as_pointer()), [args[1]])
        vectors = []
        for row in map(INT64, range(rows.literal_value)):
            offset = builder.mul(builder.select(builder.icmp_signed("<", row, args[3]), row, args[3]), args[2])
            element = splat(builder, builder.load(builder.gep(base, [offset])), matrix.lanes)
            vectors.append(_to_registers(builder, matrix, element))
        return cgutils.pack_array(builder, vectors)

    return Tile(matrix.element, matrix.lanes, rows.literal_value)(matrix, *[types.int64] * 3, rows), emit


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        access = _Access(builder, matrix, tile, args)
        vectors = [_to_memory(builder, matrix, vector) for vector in cgutils.unpack_tuple(builder, args[3])]
        with builder.if_else(access.fits, likely=True) as branches:
            for whole, branch in zip((True, False), branches, strict=True):
                with branch:
                    for r in range(tile.rows):
                        with builder.if_then(access.has_row(r), likely=True):
                            for c, (pointer, mask) in enumerate(zip(access.pointers(r), access.masks(), strict=True)):
                                vector = vectors[r * tile.columns + c]
                                if whole:
                                    builder.store(vector, pointer, align=1)
                                else:
                                    masked = vector, pointer, INT32(1), mask
                                    call_llvm(builder, "masked.store", vector.type, ir.VoidType(), *masked)

    return types.none(matrix, types.int64, types.int64, tile), emit


@intrinsic(prefer_literal=True)
def zeros(typing: Any, like: Any, rows: Any, columns: Any) -> Any:
    """A tile of zeros with the elements that loads from `like` have."""
    tile = Tile(like.element, like.lanes, rows.literal_value, columns.literal_value)
    return tile(like, rows, columns), lambda context, builder, signature, args: context.get_constant_null(tile)


@intrinsic
def lanes(typing: Any, matrix: Any) -> Any:
    return types.int64(matrix), lambda context, builder, signature, args: INT64(matrix.lanes)


@intrinsic
def elements(typing: Any, matrix: Any) -> Any:
    """A pointer to a matrix of any elements but 16-bit ones, for indexing them one by one."""
    pointer = types.CPointer(getattr(types, str(matrix.format).removeprefix("torch.")))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(builder.extract_value(args[0], 0), context.get_value_type(pointer))

    return pointer(matrix), emit


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, like: Any, rows: Any, vectors: Any) -> Any:
    """Aligned room for `rows` × `vectors` of the vectors that loads from `like` give, until the routine returns."""
    matrix, columns = Matrix(accumulator(like.format)), vectors.literal_value * like.lanes

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(matrix.stored, rows.literal_value * columns))
        room.align = 64
        fields = builder.ptrtoint(room, INT64), INT64(rows.literal_value), INT64(columns)
        return cgutils.make_anonymous_struct(builder, fields)

    return matrix(like, rows, vectors), emit


def _whole(builder: Any, matrix: Matrix, tile: Tile, args: Any) -> list[Any]:
    columns = builder.extract_value(args[0], 2)
    starts = (builder.add(builder.mul(builder.add(args[1], INT64(r)), columns), args[2]) for r in range(tile.rows))
    return [pointer for start in starts for pointer in _run(builder, matrix, tile, (args[0], start))]


@intrinsic(prefer_literal=True)
def load_whole(typing: Any, matrix: Any, row: Any, column: Any, rows: Any, vectors: Any) -> Any:
    """`load_block` of 32 or 64-bit elements, where the tile is known to fit."""
    tile = Tile(matrix.element, matrix.lanes, rows.literal_value, vectors.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, [builder.load(at, align=1) for at in _whole(builder, matrix, tile, args)])

    return tile(matrix, types.int64, types.int64, rows, vectors), emit


@intrinsic
def store_whole(typing: Any, matrix: Any, row: Any, column: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for vector, at in zip(cgutils.unpack_tuple(builder, args[3]), _whole(builder, matrix, tile, args), strict=True):
            builder.store(vector, at, align=1)

    return types.none(matrix, types.int64, types.int64, tile), emit


@intrinsic(prefer_literal=True)
def load_run(typing: Any, matrix: Any, start: Any, vectors: Any) -> Any:
    """A row of `vectors` vectors from flat index `start` on. They must fit."""
    tile = Tile(matrix.element, matrix.lanes, 1, vectors.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, [builder.load(at, align=1) for at in _run(builder, matrix, tile, args)])

    return tile(matrix, types.int64, vectors), emit


@intrinsic
def store_run(typing: Any, matrix: Any, start: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for vector, at in zip(cgutils.unpack_tuple(builder, args[2]), _run(builder, matrix, tile, args), strict=True):
            builder.store(vector, at, align=1)

    return types.none(matrix, types.int64, tile), emit


def _run(builder: Any, matrix: Matrix, tile: Tile, args: Any) -> list[Any]:
    start = builder.gep(builder.inttoptr(builder.extract_value(args[0], 0), matrix.stored.as_pointer()), [args[1]])
    offsets = range(0, tile.columns * tile.lanes, tile.lanes)
    return [builder.bitcast(builder.gep(start, [INT64(offset)]), tile.vector.as_pointer()) for offset in offsets]


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, matrix: Any, index: Any, level: Any) -> Any:
    """Start bringing the line at a flat index into the cache of `level`, a constant. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.add(builder.extract_value(args[0], 0), builder.mul(args[1], INT64(matrix.format.itemsize)))
        declared = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        builder.call(
            function, [builder.inttoptr(address, cgutils.voidptr_t), *map(INT32, (0, 4 - level.literal_value, 1))]
        )

    return types.none(matrix, types.int64, level), emit


@intrinsic
def piece(typing: Any, matrix: Any, index: Any, pieces: Any) -> Any:
    """One of `pieces` equal groups of rows: an entry of a batch, or a plane of a stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, rows, columns = cgutils.unpack_tuple(builder, args[0], 3)
        rows = builder.udiv(rows, args[2])
        offset = builder.mul(builder.mul(args[1], rows), builder.mul(columns, INT64(matrix.format.itemsize)))
        return cgutils.make_anonymous_struct(builder, [builder.add(address, offset), rows, columns])

    return matrix(matrix, types.int64, types.int64), emit


@intrinsic
def carve(typing: Any, matrix: Any, start: Any, rows: Any, columns: Any) -> Any:
    """A matrix of another shape in the same memory, from flat index `start` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.add(builder.extract_value(args[0], 0), builder.mul(args[1], INT64(matrix.format.itemsize)))
        return cgutils.make_anonymous_struct(builder, [address, args[2], args[3]])

    return matrix(matrix, *[types.int64] * 3), emit


@intrinsic
def viewed_as(typing: Any, matrix: Any, like: Any) -> Any:
    """The same memory and shape, with the dtype of `like`."""
    return like(matrix, like), lambda context, builder, signature, args: args[0]


@intrinsic
def in_halves(typing: Any, matrix: Any) -> Any:
    """A matrix of int64 as one of int32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, rows, columns = cgutils.unpack_tuple(builder, args[0], 3)
        return cgutils.make_anonymous_struct(builder, [address, rows, builder.add(columns, columns)])

    return Matrix(torch.int32)(matrix), emit


@intrinsic
def nothing(typing: Any, like: Any) -> Any:
    """What a kernel gets for None, with the dtype of `like`."""
    return like(like), lambda context, builder, signature, args: context.get_constant_null(like)
