"""out[i, j] = score(|u_i ∩ v_j|, |u_i − v_j|, |v_j − u_i|), for packed rows u [N, words] and v [M, words].

A few queries count shared bits with popcount. Many share the cost of unpacking, and count on the tensor cores.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.binary import Comparison, Engine
from tversky_kernels.backends.ranking import Ranking
from tversky_kernels.backends.triton.blocks import Block, Matrix, Tile, f, load, place, span, store
from tversky_kernels.backends.triton.launch import fit, launch, tiles
from tversky_kernels.backends.triton.ranking import TileRanking, at_least, new_peaks, store_peaks

COLUMNS = 64  # of a tile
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
    out: Matrix,
    peaks: Matrix,
    u: Matrix,
    v: Matrix,
    u_counts: Matrix,
    v_counts: Matrix,
    theta: tl.float64,
    alpha: tl.float64,
    beta: tl.float64,
    MODEL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """u and v are 32-bit words for popcount, or bytes for the tensor cores."""
    _, across, down = place(tl.program_id(0), v.rows, u.rows, TILE.columns, TILE.rows)
    i, j = span(down, TILE.rows), span(across, TILE.columns)
    total = tl.zeros((TILE.rows, TILE.columns), tl.int32)
    for step in range(tl.cdiv(u.columns, TILE.depth)):
        x, y = load(u, i, span(step, TILE.depth)), load(v, j, span(step, TILE.depth))
        if x.dtype == tl.int8:
            for bit in tl.static_range(8):
                ones = (x >> bit & 1).to(tl.int8), tl.trans((y >> bit & 1).to(tl.int8))
                total = tl.dot(ones[0], ones[1], total, out_dtype=tl.int32)
        else:
            total += tl.sum(_popcount(x[:, None, :] & y[None, :, :]), 2)

    a_only = tl.load(u_counts.pointer + i, i < u.rows, 0)[:, None] - total
    b_only = tl.load(v_counts.pointer + j, j < v.rows, 0)[None, :] - total
    measured, one = (total.to(tl.float64), a_only.to(tl.float64), b_only.to(tl.float64)), tl.full((), 1, tl.float64)
    numbers = f.Numbers(
        tl.full((), theta, tl.float64), tl.full((), alpha, tl.float64), tl.full((), beta, tl.float64), 0 * one, one
    )
    scores = f.score(measured, MODEL, numbers).to(tl.float32)
    store(out, i, j, scores)
    if peaks is not None:
        store_peaks(peaks, i, across, scores, j < v.rows)


def _scores(comparison: Comparison, with_peaks: bool) -> tuple[Tensor, Any]:
    u, v, weighting = comparison.u, comparison.v, comparison.weighting
    many = len(u) >= MANY_QUERIES
    x, y = (bits.words.view(torch.int8 if many else torch.int32) for bits in (u, v))
    out = x.new_empty((len(u), len(v)), dtype=torch.float32)
    peaks, tile = (
        new_peaks(out, COLUMNS) if with_peaks else None,
        Tile(64, COLUMNS, 32) if many else Tile(fit(len(u), 1, 8), COLUMNS, 16),
    )
    tensors = {"out": out, "peaks": peaks, "u": x, "v": y, "u_counts": u.counts, "v_counts": v.counts}
    scalars = {"theta": weighting.theta, "alpha": weighting.alpha, "beta": weighting.beta}
    programs = tiles((len(u), tile.rows), (len(v), COLUMNS))
    launch(
        binary_kernel, programs, x.device, 8 if many else 4, 3, **tensors, **scalars, MODEL=weighting.model, TILE=tile
    )
    return out, peaks


class TritonEngine(Engine):
    """With weights, the sums are float64 products, which fuse nothing."""

    def held_per_vector(self, comparison: Comparison) -> int:
        return 1 if comparison.weights is None else super().held_per_vector(comparison)

    def block(self, comparison: Comparison) -> Tensor:
        return _scores(comparison, False)[0] if comparison.weights is None else super().block(comparison)

    def offer(self, ranking: Ranking, block: Comparison, start: int) -> None:
        if block.weights is not None or not isinstance(ranking, TileRanking):
            return super().offer(ranking, block, start)
        ranking.offer_tiles(*_scores(block, True), COLUMNS, start)

    def hits(self, block: Comparison, least: float) -> tuple[Tensor, Tensor, Tensor]:
        return at_least(*_scores(block, True), COLUMNS, least) if block.weights is None else super().hits(block, least)
