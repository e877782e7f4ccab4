"""The sums that are not matrix products, and their gradients.

    out[z, i, j] = Σ_k term(a[z, i, k], b[z, j, k])
    out[z, i, k] = Σ_j grad[z, i, j]·slope(own[z, i, k], other[z, j, k])

Both are rank-1 loops on a 4-D accumulator. Triton spreads its last two axes over threads, so each thread keeps a
square of outputs in registers, and every value that it loads is used along a whole side of that square.
"""

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels import formulas
from tversky_kernels.backends.base import accumulator, batch_of
from tversky_kernels.backends.triton.blocks import Block, Pointer, Size, f, load, place, span, widen
from tversky_kernels.backends.triton.launch import launch, tiles

THREADS = 8  # along each side of a tile


@triton.jit
def _register_tile(down: Size, across: Size, SIDE: tl.constexpr, THREADS: tl.constexpr) -> tuple[Block, Block]:
    register, thread = tl.arange(0, SIDE) * THREADS, tl.arange(0, THREADS)
    rows = down.to(tl.int64) * SIDE * THREADS + register[:, None, None, None] + thread[None, None, :, None]
    return rows, across.to(tl.int64) * SIDE * THREADS + register[None, :, None, None] + thread[None, None, None, :]


@triton.jit
def strengths_kernel(out: Pointer, p: Pointer, rows: Size, width: Size, padded: Size, TILE: tl.constexpr) -> None:
    """out[z, k, i] = relu(p[z, i, k]), with zero rows up to `padded`, so that the sum's loop needs no masks."""
    z, down, across = place(padded, width, TILE, TILE)
    i, k = span(down, TILE), span(across, TILE)
    block = f.relu(widen(load(p + z * rows * width, i, k, rows, width)))
    tl.store(out + (z * width + k[None, :]) * padded + i[:, None], block, k[None, :] < width)


@triton.jit
def feature_sums_kernel(
    out: Pointer,
    a: Pointer,
    b: Pointer,
    n: Size,
    m: Size,
    width: Size,
    KIND: tl.constexpr,
    SIDE: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    TILE: tl.constexpr = SIDE * THREADS
    z, down, across = place(n, m, TILE, TILE)
    i, j = _register_tile(down, across, SIDE, THREADS)
    a_stride, b_stride = tl.cdiv(n, TILE) * TILE, tl.cdiv(m, TILE) * TILE
    a, b = a + z * width * a_stride, b + z * width * b_stride
    total = tl.zeros((SIDE, SIDE, THREADS, THREADS), out.dtype.element_ty)
    for _ in range(width):
        total += f.feature_term(tl.load(a + i), tl.load(b + j), KIND)
        a, b = a + a_stride, b + b_stride
    tl.store(out + (z * n + i) * m + j, total, (i < n) & (j < m))


@triton.jit
def feature_sums_backward_kernel(
    out: Pointer,
    grad: Pointer,
    own: Pointer,
    other: Pointer,
    n: Size,
    m: Size,
    width: Size,
    i_stride: Size,
    j_stride: Size,
    KIND: tl.constexpr,
    SIDE: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    z, down, across = place(n, width, SIDE * THREADS, SIDE * THREADS)
    i, k = _register_tile(down, across, SIDE, THREADS)
    index, inside = (z * n + i) * width + k, (i < n) & (k < width)
    a = widen(tl.load(own + index, inside, 0.0))
    grad, other = grad + z * n * m, other + z * m * width
    total = tl.zeros_like(a)
    for _ in range(m):
        g, b = widen(tl.load(grad + i * i_stride, i < n, 0.0)), widen(tl.load(other + k, k < width, 0.0))
        total += f.feature_term_backward(g, a, b, KIND)
        grad, other = grad + j_stride, other + width
    tl.store(out + index, total, inside)


def _tile(p: Tensor, largest: bool) -> dict[str, int]:
    return {"SIDE": 8 if largest and p.itemsize <= 4 else 4, "THREADS": THREADS, "num_warps": THREADS * THREADS // 32}


def _strengths(p: Tensor, tile: int) -> Tensor:
    rows, width = p.shape[-2:]
    padded = tiles((rows, tile)) * tile
    out = p.new_empty((batch_of(p), width, padded), dtype=accumulator(p.dtype))
    launch(strengths_kernel, len(out) * tiles((padded, tile), (width, tile)), out, p, rows, width, padded, TILE=tile)
    return out


def feature_sums(out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
    (n, width), m, tile = pa.shape[-2:], pb.shape[-2], _tile(pa, kind == formulas.LEAST)
    side = tile["SIDE"] * THREADS
    programs, strengths = batch_of(pa) * tiles((n, side), (m, side)), (_strengths(pa, side), _strengths(pb, side))
    launch(feature_sums_kernel, programs, out, *strengths, n, m, width, KIND=kind, **tile)


def feature_sums_backward(grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
    (n, width), m, tile = own.shape[-2:], other.shape[-2], _tile(own, False)
    out, side = own.new_empty(own.shape, dtype=accumulator(own.dtype)), tile["SIDE"] * THREADS
    programs, strides = batch_of(own) * tiles((n, side), (width, side)), grad.stride()[-2:]
    launch(feature_sums_backward_kernel, programs, out, grad, own, other, n, m, width, *strides, KIND=kind, **tile)
    return out
