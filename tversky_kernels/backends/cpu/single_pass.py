"""A whole forward or backward pass in one call, for shapes too small or too thin to repay a matrix library.

These follow `Backend.forward` and `Backend.backward` step by step. Outputs that are None are not computed.
"""

from functools import cache
from typing import Any

from tversky_kernels.backends.cpu.dots import make_dots
from tversky_kernels.backends.cpu.elementwise import chain, finish, finish_backward, pull_one_row
from tversky_kernels.backends.cpu.panels import make_pair_sums, make_pull
from tversky_kernels.backends.cpu.settings import (
    FOLDED,
    NONE,
    OTHER,
    OWN,
    PAIRED_PRODUCT,
    PRODUCT,
    PROJECTION,
    STATISTICS,
    Settings,
    f,
)
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, carve, elements, nothing, piece
from tversky_kernels.backends.cpu.simd.team import Team, routine, wait

SCALAR_ROOM = 16  # elements of scratch for each thread's three sums


@cache
def forward_kernel(least: bool, soft: bool, tile: tuple[int, int] | None, in_pairs: bool) -> Kernel:
    """The flags say which per-feature sums to compile in. With a `tile`, the sums are `dots`.

    `in_pairs` multiplies bfloat16 as it is, wherever that rounds nothing.
    """
    products, minima, soft_minima = (
        make_dots(family, *tile) if tile else make_pair_sums(family) for family in (PRODUCT, f.LEAST, f.SOFT_LEAST)
    )
    folded = make_dots(FOLDED, *tile) if tile else products
    exact_products = make_pair_sums(PAIRED_PRODUCT) if in_pairs else products

    @routine
    def forward(
        team: Team,
        batch: int,
        out: Matrix,
        sums: Matrix,
        pa: Matrix,
        pb: Matrix,
        a: Matrix,
        b: Matrix,
        features: Matrix,
        bias: Matrix,
        s: Settings,
    ) -> None:
        if features.address:
            exact_products(team, 1, pa, a, features, PROJECTION, s)
            exact_products(team, 1, pb, b, features, PROJECTION, s)
            wait(team)
        for plane in range(s.planes):
            statistic, sum_ = STATISTICS[s.layout, plane], piece(sums, plane, s.planes)
            if least and OWN[statistic, 0] == f.LEAST:
                minima(team, batch, sum_, pa, pb, statistic, s)
            elif soft and OWN[statistic, 0] == f.SOFT_LEAST:
                soft_minima(team, batch, sum_, pa, pb, statistic, s)
            elif not least and not soft and s.model == f.FOLDED:
                folded(team, batch, sum_, pa, pb, statistic, s)
            elif OWN[statistic, 0] == f.ROOT:
                products(team, batch, sum_, pa, pb, statistic, s)
            else:
                exact_products(team, batch, sum_, pa, pb, statistic, s)
        if out.address != sums.address or s.scale != 1 or bias.address:
            wait(team)
            finish(team, out, sums, bias, s)

    return Kernel(forward)


@cache
def _make_side(least: bool, soft: bool) -> Any:
    products, minima, soft_minima = map(make_pull, (PRODUCT, f.LEAST, f.SOFT_LEAST))

    @routine
    def side_backward(
        team: Team,
        batch: int,
        dp: Matrix,
        dscalars: Matrix,
        scratch: Matrix,
        dsums: Matrix,
        own: Matrix,
        other: Matrix,
        of_b: int,
        s: Settings,
    ) -> None:
        """Each two terms are chained together."""
        both, so_far, waiting = carve(scratch, 0, 2 * own.rows, own.columns), nothing(dp), NONE
        for term in range(2 * s.planes):
            statistic, grad = STATISTICS[s.layout, term // 2], piece(dsums, term // 2, s.planes)
            kind, other_kind = OWN[statistic, term % 2], OTHER[statistic, term % 2]
            kind, other_kind = (other_kind, kind) if of_b else (kind, other_kind)
            if kind == NONE or (kind in (f.PRESENT, f.ABSENT) and not s.straight_through):
                continue
            pulled = piece(both, 0 if waiting == NONE else 1, 2)
            if least and kind == f.LEAST:
                minima(team, batch, pulled, 0, grad, of_b, own, other, kind, s)
            elif soft and kind == f.SOFT_LEAST:
                soft_minima(team, batch, pulled, 0, grad, of_b, own, other, kind, s)
            elif other.rows == batch:
                pull_one_row(team, pulled, grad, other, other_kind, s)
            else:
                products(team, batch, pulled, 0, grad, of_b, other, other, other_kind, s)
            if waiting == NONE:
                waiting = kind
                continue
            wait(team)
            chain(team, dp, dscalars, piece(both, 0, 2), pulled, own, waiting, kind, so_far, s)
            wait(team)
            so_far, waiting = dp, NONE
        if waiting != NONE:
            wait(team)
            chain(team, dp, dscalars, piece(both, 0, 2), nothing(dp), own, waiting, NONE, so_far, s)
            wait(team)

    return side_backward


@cache
def backward_kernel(least: bool, soft: bool) -> Kernel:
    side_backward, products = _make_side(least, soft), make_pull(PRODUCT)

    @routine
    def backward(
        team: Team,
        batch: int,
        scratch: Matrix,
        da: Matrix,
        db: Matrix,
        dfeatures: Matrix,
        dscalars: Matrix,
        grad: Matrix,
        sums: Matrix,
        pa: Matrix,
        pb: Matrix,
        a: Matrix,
        b: Matrix,
        features: Matrix,
        s: Settings,
    ) -> None:
        """`scratch` holds `SCALAR_ROOM` for each thread, the sums, and three times the larger projection."""
        rows = carve(scratch, 0, team.size, SCALAR_ROOM) if dscalars.address else nothing(scratch)
        for index in range(3):
            elements(scratch)[SCALAR_ROOM * team.member + index] = 0
        dsums, in_operands, used = grad, rows, SCALAR_ROOM * team.size
        if s.model != f.FOLDED:
            dsums, in_operands = carve(scratch, used, sums.rows, sums.columns), nothing(rows)
            finish_backward(team, dsums, rows, grad, sums, s)
            wait(team)
        used += sums.rows * sums.columns
        pulled = carve(scratch, used + max(pa.rows, pb.rows) * pa.columns, 0, 0)
        for of_b in range(2):
            dx, x, own, other = (db, b, pb, pa) if of_b else (da, a, pa, pb)
            if dx.address or dfeatures.address or (in_operands.address and not of_b):
                dp = dx if dx.address and not features.address else carve(scratch, used, own.rows, own.columns)
                side_backward(
                    team, batch, dp, nothing(rows) if of_b else in_operands, pulled, dsums, own, other, of_b, s
                )
                if dx.address and features.address:
                    products(team, 1, dx, 0, dp, 0, features, features, f.RAW, s)
                if dfeatures.address:
                    products(team, 1, dfeatures, of_b, dp, 1, x, x, f.RAW, s)
        if dscalars.address and team.member == 0:
            for index in range(3):
                elements(dscalars)[index] = 0
                for member in range(team.size):
                    elements(dscalars)[index] += elements(rows)[SCALAR_ROOM * member + index]

    return Kernel(backward)
