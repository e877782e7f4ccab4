"""out[z, i, j] = scale·Σ_k x[z, i, k]·y[z, j, k] + bias[j], for x and y of any strides.

It serves the projections, the sums over features and every backward product. Nothing stands between a load and the
product, so the tensor cores run asynchronously. A thin output is split along k and its parts are added in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.base import accumulator, batch_of
from tversky_kernels.backends.triton.blocks import Pointer, Several, dot, span, store
from tversky_kernels.backends.triton.launch import Hardware, fit, launch, precision, tiles, wide

GROUP = tl.constexpr(8)  # row tiles that run together, and so share y in the L2 cache
SHORTEST_SPLIT = 512


@triton.jit
def matmul_kernel(
    out: Pointer,
    x: Pointer,
    y: Pointer,
    bias: Pointer,
    scale: tl.float64,
    sizes: Several,
    x_strides: Several,
    y_strides: Several,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, n, m, inner, run = sizes
    down, across = tl.cdiv(n, ROWS), tl.cdiv(m, COLUMNS)
    plane, tile = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    top = tile // (GROUP * across) * GROUP
    height, within = tl.minimum(down - top, GROUP), tile % (GROUP * across)
    i, j, k = span(top + within % height, ROWS), span(within // height, COLUMNS), tl.arange(0, DEPTH)

    z, start = plane % batch, plane // batch * run
    xs = x + z * x_strides[0] + i[:, None] * x_strides[1] + (start + k)[None, :] * x_strides[2]
    ys = y + z * y_strides[0] + j[None, :] * y_strides[1] + (start + k)[:, None] * y_strides[2]
    length = tl.minimum(inner - start, run).to(tl.int32)
    tl.assume(length > 0)
    total = tl.zeros((ROWS, COLUMNS), WIDE)
    for done in range(0, length, DEPTH):
        left = tl.load(xs, (i[:, None] < n) & (k[None, :] < length - done), 0.0)
        right = tl.load(ys, (j[None, :] < m) & (k[:, None] < length - done), 0.0)
        total = dot(left, right, total, PRECISION)
        xs += tl.cast(x_strides[2], tl.int64) * DEPTH
        ys += tl.cast(y_strides[2], tl.int64) * DEPTH

    total *= tl.full((), scale, WIDE)
    if bias is not None:
        total += tl.load(bias + j, j < tl.where(start == 0, m, 0), 0.0).to(WIDE)[None, :]
    store(out + plane * n * m, i, j, n, m, total)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def tiling(x: Tensor, y: Tensor, hardware: Hardware) -> Tiling:
    """The largest tile that still gives every processor work, and whose pipeline fits in shared memory."""
    (n, inner), m, itemsize = x.shape[-2:], y.shape[-2], max(x.itemsize, y.itemsize)
    aligned = all(size % 16 == 0 for size in (*_long_strides(x), *_long_strides(y), inner))
    # Before Hopper, with its larger shared memory, operands pass through registers and the widest tile spills.
    widest = 256 if hardware.shared_bytes > 200 << 10 else 128
    rows, columns = {2: (128, widest if aligned else 64), 4: (128 if aligned else 64, 64), 8: (64, 32)}[itemsize]
    rows, columns, depth = fit(n, 16, rows), fit(m, 16, columns), 16 if itemsize > 2 else 64 if aligned else 32
    while max(rows, columns) > 64 and (
        batch_of(x) * tiles((n, rows), (m, columns)) < hardware.processors
        or 3 * (rows + columns) * depth * itemsize > hardware.shared_bytes
    ):
        rows, columns = (rows, columns // 2) if columns >= rows else (rows // 2, columns)
    stages = min(3, hardware.shared_bytes // ((rows + columns) * depth * itemsize))
    return Tiling(rows, columns, depth, 8 if rows * columns * itemsize >= 1 << 14 else 4, stages)


def _long_strides(x: Tensor) -> list[int]:
    """The strides that decide whether loads can be vectors. A column-major operand needs whole vectors of rows."""
    return [stride for stride in x.stride() if stride != 1] + ([] if x.stride(-1) == 1 else [x.shape[-2]])


def _strides(x: Tensor) -> tuple[int, ...]:
    return x.stride() if x.dim() == 3 else (0, *x.stride())


def matmul(out: Tensor, x: Tensor, y: Tensor, scale: float, bias: Tensor | None, hardware: Hardware) -> Tensor:
    (n, inner), m, batch, tile = x.shape[-2:], y.shape[-2], batch_of(x), tiling(x, y, hardware)
    programs = batch * tiles((n, tile.rows), (m, tile.columns))
    wanted = max(1, min(hardware.processors // programs, inner // SHORTEST_SPLIT))
    run = tiles((inner, wanted * tile.depth)) * tile.depth
    splits = tiles((inner, run))
    parts = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=accumulator(out.dtype))
    launch(
        matmul_kernel,
        splits * programs,
        *(parts, x, y, bias, scale, (batch, n, m, inner, run), _strides(x), _strides(y)),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        WIDE=wide(x.dtype),
        PRECISION=precision(x.dtype),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        return torch.sum(parts, 0, out=out) if out.dtype == parts.dtype else out.copy_(parts.sum(0))
    return out
