"""out[i, j] = score(|u_i ∩ v_j|, |u_i − v_j|, |v_j − u_i|), for packed rows u [N, words] and v [M, words].

A few queries count shared bits with popcount. Many share the cost of unpacking, and count on the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.base import Backend
from tversky_kernels.backends.triton.blocks import Block, Pointer, Size, f, load, place, span, store
from tversky_kernels.backends.triton.launch import fit, launch, tiles
from tversky_kernels.binary.bits import Bits
from tversky_kernels.binary.engine import Engine, Weighting

MANY_QUERIES = 64


@triton.jit
def _popcount(words: Block) -> Block:
    """The compiler turns this into one instruction, and the interpreter can run it."""
    x = words.to(tl.uint32, bitcast=True)
    x = x - (x >> 1 & 0x55555555)
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def binary_kernel(
    out: Pointer,
    u: Pointer,
    v: Pointer,
    u_counts: Pointer,
    v_counts: Pointer,
    theta: tl.float64,
    alpha: tl.float64,
    beta: tl.float64,
    n: Size,
    m: Size,
    width: Size,
    MODEL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """u and v are 32-bit words for popcount, or bytes for the tensor cores."""
    _, down, across = place(n, m, TILE[0], TILE[1])
    i, j = span(down, TILE[0]), span(across, TILE[1])
    total = tl.zeros((TILE[0], TILE[1]), tl.int32)
    for step in range(tl.cdiv(width, TILE[2])):
        k = span(step, TILE[2])
        x, y = load(u, i, k, n, width), load(v, j, k, m, width)
        if x.dtype == tl.int8:
            for bit in tl.static_range(8):
                total = tl.dot(
                    (x >> bit & 1).to(tl.int8), tl.trans((y >> bit & 1).to(tl.int8)), total, out_dtype=tl.int32
                )
        else:
            total += tl.sum(_popcount(x[:, None, :] & y[None, :, :]), 2)

    a_only, b_only = tl.load(u_counts + i, i < n, 0)[:, None] - total, tl.load(v_counts + j, j < m, 0)[None, :] - total
    measured = total.to(tl.float64), a_only.to(tl.float64), b_only.to(tl.float64)
    scalars = tl.full((), theta, tl.float64), tl.full((), alpha, tl.float64), tl.full((), beta, tl.float64)
    store(out, i, j, n, m, f.score(measured, MODEL, scalars[0], scalars[1], scalars[2], 0.0))


class TritonEngine(Engine):
    def held_per_vector(self, u: Bits, weights: Tensor | None) -> int:
        return 1 if weights is None else u.n_bits

    def block(self, u: Bits, v: Bits, weighting: Weighting, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        if weights is not None:
            return super().block(u, v, weighting, weights, dtype)
        n, m, many = len(u), len(v), len(u) >= MANY_QUERIES
        x, y = (bits.words.view(torch.int8 if many else torch.int32) for bits in (u, v))
        out, tile = x.new_empty((n, m), dtype=dtype), (64, 64, 32) if many else (fit(n, 1, 8), 64, 16)
        arguments = out, x, y, u.counts, v.counts, *weighting[:3], n, m, x.shape[1]
        launch(binary_kernel, tiles((n, tile[0]), (m, tile[1])), *arguments, MODEL=weighting.model, TILE=tile)
        return out


def load_engine(backend: Backend) -> Engine:
    return TritonEngine(backend)
