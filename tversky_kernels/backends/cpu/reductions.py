"""Register-tiled sums over features, and their gradients.

    pair_sums   out[i, j] = Σ_k term(x[i, k], y[j, k])                x [batch·N, K], y [batch·M, K]
    pull        out[i, k] = Σ_j grad[i, j]·slope(own[i, k], other[j, k])

The family is PRODUCT, whose operands are picked at run time and never stored, LEAST, SOFT_LEAST or POPCOUNT.
"""

from functools import cache
from typing import Any

from tversky_kernels.backends.cpu.settings import NONE, OTHER, OWN, Settings, f
from tversky_kernels.backends.cpu.simd.memory import Matrix, lanes, load_block, load_repeated, piece, store, zeros
from tversky_kernels.backends.cpu.simd.team import Team, groups, routine, share
from tversky_kernels.backends.cpu.simd.tiles import VECTOR_BYTES, across, lane_sums, popcount, relu

PRODUCT, POPCOUNT = -1, -2
TILE_ROWS = 4
TILE_COLUMNS = 4 if VECTOR_BYTES == 64 else 2  # 32 registers, or 16
STRIPS = 4  # tiles across the features in one unit of `pull`'s work
BLOCK = 64  # rows of y that stay in cache while x passes
RUN = 256  # terms that `pull` adds in registers, which bounds the rounding error


@cache
def make_pair_sums(family: int, rows: int, columns: int) -> Any:
    @routine
    def pair_sums(team: Team, batch: int, out: Matrix, x: Matrix, y: Matrix, statistic: int, s: Settings) -> None:
        tiles, blocks = groups(x.rows // batch, rows), groups(out.columns, BLOCK)
        for unit in share(team, batch * blocks * tiles):
            z, i, start = unit // (blocks * tiles), unit % tiles * rows, unit // tiles % blocks * BLOCK
            sums, xs, ys = piece(out, z, batch), piece(x, z, batch), piece(y, z, batch)
            for j in range(start, min(start + BLOCK, ys.rows), columns):
                total = zeros(x, rows, columns)
                for term in range(1 if OWN[statistic, 1] == NONE else 2):
                    left, right = OWN[statistic, term], OTHER[statistic, term]
                    for k in range(0, x.columns, lanes(x)):
                        a, b = load_block(xs, i, k, rows, 1), across(load_block(ys, j, k, columns, 1))
                        if family == PRODUCT:
                            a = f.operand(a, left, s)
                            total += a * f.operand(b, right, s)
                        elif family == POPCOUNT:
                            total += popcount(a & b)
                        else:
                            total += f.feature_term(relu(a), relu(b), family)
                store(sums, i, j, lane_sums(total))

    return pair_sums


@cache
def make_pull(family: int, rows: int, columns: int) -> Any:
    vectors = columns if family == PRODUCT else 2  # the others keep `own` in registers too

    @routine
    def pull(
        team: Team,
        batch: int,
        out: Matrix,
        add: int,
        grad: Matrix,
        transposed: int,
        own: Matrix,
        other: Matrix,
        kind: int,
        s: Settings,
    ) -> None:
        width = vectors * lanes(other)
        tiles, blocks = groups(out.rows // batch, rows), groups(out.columns, STRIPS * width)
        i_stride, j_stride = (1, grad.columns) if transposed else (grad.columns, 1)
        for start in range(0, other.rows // batch, RUN):
            for unit in share(team, batch * tiles * blocks):
                z, i, left = unit // (tiles * blocks), unit % tiles * rows, unit // tiles % blocks * STRIPS * width
                sums, grads = piece(out, z, batch), piece(grad, z, batch)
                owns, others = piece(own, z, batch), piece(other, z, batch)
                for k in range(left, min(left + STRIPS * width, out.columns), width):
                    a, total = load_block(owns, i, k, rows, vectors), zeros(out, rows, vectors)
                    for j in range(start, min(start + RUN, others.rows)):
                        g = load_repeated(grads, i * i_stride + j * j_stride, i_stride, sums.rows - 1 - i, rows)
                        b = load_block(others, j, k, 1, vectors)
                        if family == PRODUCT:
                            total += g * f.operand(b, kind, s)
                        else:
                            total += f.feature_term_backward(g, a, b, family)
                    if add or start:
                        total += load_block(sums, i, k, rows, vectors)
                    store(sums, i, k, total)

    return pull
