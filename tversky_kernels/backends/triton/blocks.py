"""What the Triton kernels share: the formulas, and loads and stores of blocks. Offsets are 64-bit."""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from tversky_kernels.core import formulas

# Annotations. Triton reads the text `tl.constexpr`, and treats these as ordinary arguments.
Block: TypeAlias = tl.tensor
Size: TypeAlias = tl.tensor
Matrix: TypeAlias = tl.tuple  # `launch.Matrix`
Several: TypeAlias = tl.tuple  # of any of those

NO_ROW = tl.constexpr(1 << 40)  # past the end of every matrix


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int = 1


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
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)  # in float32, `sqrt` and `/` are approximate


@triton.jit
def _divide(x: Block, y: Block) -> Block:
    return tl.div_rn(x + tl.zeros_like(y), y) if y.dtype == tl.float32 else x / y


@triton.jit
def _exp(x: Block) -> Block:
    return tl.exp(x)


@triton.jit
def _log(x: Block) -> Block:
    return tl.log(x)


@triton.jit
def _unknown(like: Block, code: tl.constexpr) -> Block:
    tl.static_assert(False, "no formula has this code")
    return like


_PRIMITIVES = _where, _minimum, _relu, _abs, _sqrt, _divide, _exp, _log, _unknown
_NAMES = {p.__name__.removeprefix("_"): p for p in _PRIMITIVES} | {"tl": tl, "Values": Block, "Code": tl.constexpr}
f: Any = formulas.translate(triton.jit, tl.constexpr, _NAMES)


@triton.jit
def span(index: Size, SIZE: tl.constexpr) -> Block:
    return tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def rows_of(entry: Size, rows: Block, height: Size) -> Block:
    """Rows of one entry of a batch, as rows of the whole."""
    return tl.where(rows < height, tl.cast(entry, tl.int64) * height + rows, NO_ROW)


@triton.jit
def place(program: Size, rows: Size, columns: Size, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Size, ...]:
    """A program's (batch entry, row tile, column tile). One grid axis holds 2³¹ programs; the others, 65,535."""
    across, down = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS)
    return program // (across * down), program // across % down, program % across


@triton.jit
def widen(x: Block) -> Block:
    return x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)


@triton.jit
def load(m: Matrix, i: Block, j: Block) -> Block:
    """A block, with zeros outside the matrix."""
    return tl.load(m.pointer + i[:, None] * m.stride + j[None, :], (i[:, None] < m.rows) & (j[None, :] < m.columns), 0)


@triton.jit
def store(m: Matrix, i: Block, j: Block, block: Block) -> None:
    tl.store(m.pointer + i[:, None] * m.stride + j[None, :], block, (i[:, None] < m.rows) & (j[None, :] < m.columns))


@triton.jit
def zeros(like: Matrix, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """In the dtype that sums of `like` accumulate in."""
    return widen(tl.zeros((ROWS, COLUMNS), like.pointer.dtype.element_ty))


@triton.jit
def numbers_of(scalars: Several, like: Block) -> Several:
    theta, alpha, beta = tl.load(scalars.theta), tl.load(scalars.alpha), tl.load(scalars.beta)
    smoothing, scale = scalars.options
    smoothing = tl.cast(smoothing, tl.int64).to(tl.float64, bitcast=True).to(like.dtype)
    scale = tl.cast(scale, tl.int64).to(tl.float64, bitcast=True).to(like.dtype)
    return f.Numbers(theta.to(like.dtype), alpha.to(like.dtype), beta.to(like.dtype), smoothing, scale)


@triton.jit
def report(scalar_rows: Matrix, row: Size, terms: Several) -> None:
    """Each program has its own row of the scalars' gradients. Atomics would not give the same bits twice."""
    for index in tl.static_range(3):
        tl.store(scalar_rows.pointer + tl.cast(row, tl.int64) * 3 + index, tl.sum(terms[index]))


@triton.jit
def dot(x: Block, y: Block, total: Block) -> Block:
    """Never in TF32, whose operands Triton truncates where cuBLAS rounds them."""
    return tl.dot(x, y, total, input_precision="ieee", out_dtype=total.dtype)
