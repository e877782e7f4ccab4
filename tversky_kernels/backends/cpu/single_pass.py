"""A whole forward or backward pass in one call, for shapes too small or too thin to repay a matrix library.

These follow `Backend.forward` and `Backend.backward` step by step. Outputs that are None are not computed.
"""

from functools import cache
from typing import Any

from tversky_kernels.backends.cpu.elementwise import chain, finish, finish_backward
from tversky_kernels.backends.cpu.reductions import PRODUCT, make_pair_sums, make_pull
from tversky_kernels.backends.cpu.settings import NONE, OTHER, OWN, PROJECTION, STATISTICS, Settings, f
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, carve, nothing, piece
from tversky_kernels.backends.cpu.simd.team import Team, routine, wait


@cache
def forward_kernel(least: bool, soft: bool, rows: int, columns: int) -> Kernel:
    """The flags say which per-feature sums to compile in. The rest is the register tile."""
    products, minima, soft_minima = (
        make_pair_sums(family, rows, columns) for family in (PRODUCT, f.LEAST, f.SOFT_LEAST)
    )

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
            products(team, 1, pa, a, features, PROJECTION, s)
            products(team, 1, pb, b, features, PROJECTION, s)
            wait(team)
        for plane in range(s.planes):
            statistic, sum_ = STATISTICS[s.layout, plane], piece(sums, plane, s.planes)
            if least and OWN[statistic, 0] == f.LEAST:
                minima(team, batch, sum_, pa, pb, statistic, s)
            elif soft and OWN[statistic, 0] == f.SOFT_LEAST:
                soft_minima(team, batch, sum_, pa, pb, statistic, s)
            else:
                products(team, batch, sum_, pa, pb, statistic, s)
        wait(team)
        finish(team, out, sums, bias, s)

    return Kernel(forward)


@cache
def _make_side(least: bool, soft: bool, rows: int, columns: int) -> Any:
    products, minima, soft_minima = (make_pull(family, rows, columns) for family in (PRODUCT, f.LEAST, f.SOFT_LEAST))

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
        pulled, so_far = carve(scratch, 0, own.rows, own.columns), nothing(dp)
        for term in range(2 * s.planes):
            statistic, grad = STATISTICS[s.layout, term // 2], piece(dsums, term // 2, s.planes)
            kind, other_kind = OWN[statistic, term % 2], OTHER[statistic, term % 2]
            kind, other_kind = (other_kind, kind) if of_b else (kind, other_kind)
            if kind == NONE or (kind in (f.PRESENT, f.ABSENT) and not s.straight_through):
                continue
            if least and kind == f.LEAST:
                minima(team, batch, pulled, 0, grad, of_b, own, other, kind, s)
            elif soft and kind == f.SOFT_LEAST:
                soft_minima(team, batch, pulled, 0, grad, of_b, own, other, kind, s)
            else:
                products(team, batch, pulled, 0, grad, of_b, own, other, other_kind, s)
            wait(team)
            chain(team, dp, dscalars, pulled, own, kind, NONE, so_far, s)
            wait(team)
            so_far = dp

    return side_backward


@cache
def backward_kernel(least: bool, soft: bool, rows: int, columns: int) -> Kernel:
    side_backward, products = _make_side(least, soft, rows, columns), make_pull(PRODUCT, rows, columns)

    @routine
    def backward(
        team: Team,
        batch: int,
        scratch: Matrix,
        dpa: Matrix,
        dpb: Matrix,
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
        """`scratch` holds the larger projection and then the sums."""
        dsums, in_operands = grad, dscalars
        if s.model != f.FOLDED:
            dsums = carve(scratch, max(pa.rows, pb.rows) * pa.columns, sums.rows, sums.columns)
            finish_backward(team, dsums, dscalars, grad, sums, s)
            in_operands = nothing(dscalars)
            wait(team)
        if dpa.address:
            side_backward(team, batch, dpa, in_operands, scratch, dsums, pa, pb, 0, s)
        if dpb.address:
            side_backward(team, batch, dpb, nothing(dscalars), scratch, dsums, pb, pa, 1, s)
        if da.address:
            products(team, 1, da, 0, dpa, 0, a, features, f.RAW, s)
        if db.address:
            products(team, 1, db, 0, dpb, 0, b, features, f.RAW, s)
        if dfeatures.address:
            products(team, 1, dfeatures, 0, dpa, 1, features, a, f.RAW, s)
            products(team, 1, dfeatures, 1, dpb, 1, features, b, f.RAW, s)

    return Kernel(backward)
