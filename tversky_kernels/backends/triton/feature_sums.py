"""The sums that are not matrix products, and their gradients.

    out[z, i, j] = Σ_k term(a[z, i, k], b[z, j, k])
    out[z, i, k] = Σ_j grad[z, i, j]·slope(own[z, i, k], other[z, j, k])

Both are rank-1 loops on a 4-D accumulator. Triton spreads its last two axes over threads, so each thread keeps a
square of outputs in registers, and every value that it loads is used along a whole side of that square.
"""

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.triton.blocks import Block, Matrix, Size, f, load, place, rows_of, span, store, widen
from tversky_kernels.backends.triton.launch import Hardware, launch, tiles
from tversky_kernels.core import formulas
from tversky_kernels.core.values import accumulator, batch_of

THREADS = tl.constexpr(8)  # along each side of a tile
WARPS = 2
SHORTEST_RUN = 64


@triton.jit
def _register_tile(down: Size, across: Size, SIDE: tl.constexpr) -> tuple[Block, Block]:
    register, thread = tl.arange(0, SIDE // THREADS) * THREADS, tl.arange(0, THREADS)
    rows = down.to(tl.int64) * SIDE + register[:, None, None, None] + thread[None, None, :, None]
    return rows, across.to(tl.int64) * SIDE + register[None, :, None, None] + thread[None, None, None, :]


@triton.jit
def strengths_kernel(out: Matrix, p: Matrix, height: Size, SIDE: tl.constexpr) -> None:
    """out[z, k, i] = relu(p[z, i, k]), with zeros up to a whole tile of rows, so that the sum's loop needs no masks."""
    z, down, across = place(tl.program_id(0), out.columns, p.columns, SIDE, SIDE)
    i, k = span(down, SIDE), span(across, SIDE)
    store(out, rows_of(z, k, p.columns), i, tl.trans(f.relu(widen(load(p, rows_of(z, i, height), k)))))


@triton.jit
def feature_sums_kernel(
    out: Matrix, a: Matrix, b: Matrix, n: Size, width: Size, KIND: tl.constexpr, SIDE: tl.constexpr
) -> None:
    z, down, across = place(tl.program_id(0), n, out.columns, SIDE, SIDE)
    i, j = _register_tile(down, across, SIDE)
    z = z.to(tl.int64)
    x, y = a.pointer + z * width * a.stride, b.pointer + z * width * b.stride
    total = tl.zeros((SIDE // THREADS, SIDE // THREADS, THREADS, THREADS), out.pointer.dtype.element_ty)
    for _ in range(width):
        total += f.feature_term(tl.load(x + i), tl.load(y + j), KIND)
        x, y = x + a.stride, y + b.stride
    tl.store(out.pointer + (z * n + i) * out.stride + j, total, (i < n) & (j < out.columns))


@triton.jit
def feature_sums_backward_kernel(
    out: Matrix,
    grad: Matrix,
    own: Matrix,
    other: Matrix,
    batch: Size,
    run: Size,
    TRANSPOSED: tl.constexpr,
    KIND: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Each `run` of the other side's rows has its own plane of `out`."""
    n, m = own.rows // batch, other.rows // batch
    plane, down, across = place(tl.program_id(0), n, own.columns, SIDE, SIDE)
    i, k = _register_tile(down, across, SIDE)
    z, start, inside = (plane % batch).to(tl.int64), (plane // batch).to(tl.int64) * run, (i < n) & (k < own.columns)
    a = widen(tl.load(own.pointer + (z * n + i) * own.stride + k, inside, 0.0))
    i_stride, j_stride = (1, grad.stride) if TRANSPOSED else (grad.stride, 1)
    grads = grad.pointer + z * (grad.rows // batch) * grad.stride + start * j_stride
    others, total = other.pointer + (z * m + start) * other.stride, tl.zeros_like(a)
    for _ in range(tl.minimum(m - start, run).to(tl.int32)):
        g, b = widen(tl.load(grads + i * i_stride, i < n, 0.0)), widen(tl.load(others + k, k < own.columns, 0.0))
        total += f.feature_term_backward(g, a, b, KIND)
        grads, others = grads + j_stride, others + other.stride
    tl.store(out.pointer + (plane.to(tl.int64) * n + i) * out.stride + k, total, inside)


def run_of(length: int, programs: int, hardware: Hardware, multiple: int = 1) -> int:
    """How much of a summed axis each program takes, so that every processor gets two programs."""
    wanted = max(1, min(tiles((2 * hardware.processors, programs)), length // SHORTEST_RUN))
    return tiles((length, wanted * multiple)) * multiple


def _strengths(p: Tensor, side: int) -> Tensor:
    rows, width = p.shape[-2:]
    out = p.new_empty((batch_of(p), width, tiles((rows, side)) * side), dtype=accumulator(p.dtype))
    launch(
        strengths_kernel, len(out) * tiles((rows, side), (width, side)), p.device, out=out, p=p, height=rows, SIDE=side
    )
    return out


def feature_sums(out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
    (n, width), side = pa.shape[-2:], 64 if kind == formulas.LEAST and pa.itemsize <= 4 else 32
    programs, a, b = batch_of(pa) * tiles((n, side), (pb.shape[-2], side)), _strengths(pa, side), _strengths(pb, side)
    launch(feature_sums_kernel, programs, out.device, WARPS, out=out, a=a, b=b, n=n, width=width, KIND=kind, SIDE=side)


def feature_sums_backward(grad: Tensor, own: Tensor, other: Tensor, kind: int, hardware: Hardware) -> Tensor:
    batch, m, side, transposed = batch_of(own), other.shape[-2], 32, grad.stride(-1) != 1
    programs = batch * tiles((own.shape[-2], side), (own.shape[-1], side))
    run = run_of(m, programs, hardware)
    parts = own.new_empty((tiles((m, run)), *own.shape), dtype=accumulator(own.dtype))
    arguments = {
        "out": parts,
        "grad": grad.mT if transposed else grad,
        "own": own,
        "other": other,
        "batch": batch,
        "run": run,
    }
    constants = {"TRANSPOSED": transposed, "KIND": kind, "SIDE": side}
    launch(feature_sums_backward_kernel, len(parts) * programs, own.device, WARPS, **arguments, **constants)
    return parts.sum(0) if len(parts) > 1 else parts[0]
