"""What the Triton kernels share: the formulas, and loads, stores and products of blocks. Offsets are 64-bit."""

from typing import Any, TypeAlias

import triton
import triton.language as tl

from tversky_kernels import formulas

# Annotations. Triton reads the text `tl.constexpr`, and treats these as ordinary arguments.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Size: TypeAlias = tl.tensor
Several: TypeAlias = tl.tuple  # of any of those


@triton.jit
def _where(condition: Block, x: Block, y: Block) -> Block:
    return tl.where(condition, x, y)


@triton.jit
def _minimum(x: Block, y: Block) -> Block:
    return tl.minimum(x, y)


@triton.jit
def _relu(x: Block) -> Block:
    return tl.where(x < 0.0, 0.0, x)  # this way round, a NaN stays


@triton.jit
def _abs(x: Block) -> Block:
    return tl.abs(x)


@triton.jit
def _sqrt(x: Block) -> Block:
    return tl.sqrt(x)


@triton.jit
def _exp(x: Block) -> Block:
    return tl.exp(x)


@triton.jit
def _log(x: Block) -> Block:
    return tl.log(x)


_PRIMITIVES = {p.__name__.removeprefix("_"): p for p in (_where, _minimum, _relu, _abs, _sqrt, _exp, _log)}
f: Any = formulas.translate(triton.jit, tl.constexpr, _PRIMITIVES | {"tl": tl, "Values": Block, "Code": tl.constexpr})


@triton.jit
def span(index: Size, SIZE: tl.constexpr) -> Block:
    return tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def place(rows: Size, columns: Size, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Size, Size, Size]:
    """This program's (batch entry, row tile, column tile). One grid axis holds 2³¹ programs; the others, 65,535."""
    across, down, program = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS), tl.program_id(0)
    return (program // (across * down)).to(tl.int64), program // across % down, program % across


@triton.jit
def widen(x: Block) -> Block:
    return x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)


@triton.jit
def load(matrix: Pointer, i: Block, j: Block, rows: Size, columns: Size) -> Block:
    """A block of a contiguous matrix, with zeros outside it."""
    return tl.load(matrix + i[:, None] * columns + j[None, :], (i[:, None] < rows) & (j[None, :] < columns), 0.0)


@triton.jit
def store(matrix: Pointer, i: Block, j: Block, rows: Size, columns: Size, block: Block) -> None:
    tl.store(matrix + i[:, None] * columns + j[None, :], block, (i[:, None] < rows) & (j[None, :] < columns))


@triton.jit
def load_scalars(scalars: Several, WIDE: tl.constexpr) -> tuple[Block, Block, Block]:
    return tl.load(scalars[0]).to(WIDE), tl.load(scalars[1]).to(WIDE), tl.load(scalars[2]).to(WIDE)


@triton.jit
def report(dscalars: Pointer, terms: Several) -> None:
    """Each program has its own row of [programs, 3]. Atomics would not give the same bits twice."""
    for index in tl.static_range(3):
        tl.store(dscalars + tl.program_id(0).to(tl.int64) * 3 + index, tl.sum(terms[index]))


@triton.jit
def dot(x: Block, y: Block, total: Block, PRECISION: tl.constexpr) -> Block:
    if x.dtype == y.dtype:
        total = tl.dot(x, y, total, input_precision=PRECISION, out_dtype=total.dtype)
    else:
        # A float32 gradient meets float16 operands. TF32 has float16's precision and float32's range.
        total = tl.dot(x.to(tl.float32), y.to(tl.float32), total, input_precision="tf32")
    return total
