"""Sums over features with the lanes along the features: out[i, j] = Σ_k term(x[i, k], y[j, k]).

Both sides are read where they lie, and their operands are made in registers. That suits a side with few rows, for
which the other's would be written out only to be read once.
"""

from functools import cache
from typing import Any

from tversky_kernels.backends.cpu.settings import FOLDED, OTHER, OWN, POPCOUNT, PRODUCT, Settings, f
from tversky_kernels.backends.cpu.simd.memory import Matrix, lanes, load_block, piece, prefetch, store, zeros
from tversky_kernels.backends.cpu.simd.team import Team, groups, routine, share
from tversky_kernels.backends.cpu.simd.tiles import VECTOR_BYTES, across, lane_sums, popcount, relu
from tversky_kernels.core.plan import FOLDED_SCORE

TILE_ROWS = 4
TILE_COLUMNS = 4 if VECTOR_BYTES == 64 else 2  # 32 registers, or 16
BLOCK = 32  # rows of y that stay in cache while x passes
AHEAD = 1024  # elements of y that are on their way from memory


@cache
def make_dots(family: int, rows: int, columns: int) -> Any:
    """x is [batch·N, K] and y [batch·M, K]. A tile is `rows` × `columns` pairs."""
    (shared, alone), (strength, absent) = FOLDED_SCORE.own, FOLDED_SCORE.other
    rows = min(rows, TILE_COLUMNS) if family == FOLDED else rows  # two operands a side take twice the registers

    @routine
    def dots(team: Team, batch: int, out: Matrix, x: Matrix, y: Matrix, statistic: int, s: Settings) -> None:
        tiles, blocks = groups(x.rows // batch, rows), groups(out.columns, BLOCK)
        left, right = OWN[statistic, 0], OTHER[statistic, 0]
        for unit in share(team, batch * blocks * tiles):
            z, i, start = unit // (blocks * tiles), unit % tiles * rows, unit // tiles % blocks * BLOCK
            sums, xs, ys = piece(out, z, batch), piece(x, z, batch), piece(y, z, batch)
            for j in range(start, min(start + BLOCK, ys.rows), columns):
                total = zeros(x, rows, columns)
                for k in range(0, x.columns, lanes(x)):
                    for row in range(columns):  # the processor cannot foresee several rows that are read in turn
                        prefetch(ys, (j + columns) * x.columns + AHEAD + k * columns + row * lanes(x), 1)
                    a, b = load_block(xs, i, k, rows, 1), across(load_block(ys, j, k, columns, 1))
                    if family == FOLDED:
                        total += f.operand(a, shared, s) * f.operand(b, strength, s)
                        total += f.operand(a, alone, s) * f.operand(b, absent, s)
                    elif family == PRODUCT:
                        total += f.operand(a, left, s) * f.operand(b, right, s)
                    elif family == POPCOUNT:
                        total += popcount(a & b)
                    else:
                        total += f.feature_term(relu(a), relu(b), family)
                store(sums, i, j, lane_sums(total))

    return dots
