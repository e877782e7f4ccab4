"""The whole backward pass in two launches: partial sums, and then their ordered totals.

    dp[i, k] = chain(Σ_j dsums[i, j]·operand(other[j, k]))     dx = dp·features     dfeatures = dpᵀ·x

Every step is linear in dsums, so a program can take a tile of one side's rows, some features and a run of the other
side's rows all the way to its own part of each gradient.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.triton.blocks import (
    Block,
    Matrix,
    Several,
    Size,
    Tile,
    dot,
    f,
    load,
    numbers_of,
    place,
    report,
    rows_of,
    span,
    store,
    widen,
    zeros,
)
from tversky_kernels.backends.triton.feature_sums import run_of
from tversky_kernels.backends.triton.finish import sums_backward
from tversky_kernels.backends.triton.launch import Hardware, launch, tiles
from tversky_kernels.backends.triton.operands import plus, sharpness_of
from tversky_kernels.backends.triton.single_pass import LARGEST_BANK, is_paired, small_tile
from tversky_kernels.backends.triton.totals import add_up
from tversky_kernels.core.values import Allocate, Gradients, Needs, Problem, Saved, accumulator, batch_of, new_gradients

MOST_TERMS = 1 << 25  # pairs × features; past this, writing the operands out for cuBLAS should pay
MOST_PARTS = 1 << 21  # numbers in the parts of a bank's gradient


class Share(NamedTuple):
    """How one side's work is dealt out."""

    programs: int
    height: int  # its rows in each entry of the batch
    others: int
    run: int  # the other side's rows for each program
    depth: int  # features for each program


class Division(NamedTuple):
    a: Share
    b: Share
    tile: Tile
    parts: tuple[int, ...]  # of each of the `Gradients`


@triton.jit
def _multiply(x: Block, y: Block, like: Matrix) -> Block:
    """Gradients are too small for float16."""
    total = zeros(like, x.shape[0], y.shape[1])
    if like.pointer.dtype.element_ty == tl.bfloat16:
        total = dot(x.to(tl.bfloat16), y.to(tl.bfloat16), total)
    else:
        total = dot(x.to(total.dtype), y.to(total.dtype), total)
    return total


@triton.jit
def _pull(
    grad: Block, p: Block, q: Block, like: Matrix, numbers: Several, KIND: tl.constexpr, PAIRED: tl.constexpr
) -> Block:
    """The gradient of an operand of p, where the other side's is this KIND of q."""
    if KIND != f.LEAST and KIND != f.SOFT_LEAST:
        pulled = grad * f.operand(q, KIND, numbers) if PAIRED else _multiply(grad, f.operand(q, KIND, numbers), like)
    elif PAIRED:
        pulled = f.feature_term_backward(grad, p, q, KIND)
    else:
        pulled = tl.sum(f.feature_term_backward(grad[:, :, None], p[:, None, :], q[None, :, :], KIND), 1)
    return pulled * numbers.scale


@triton.jit
def _side(
    dx: Matrix,
    dfeatures: Matrix,
    scalar_rows: Matrix,
    grad: Matrix,
    sums: Matrix,
    own: Matrix,
    other: Matrix,
    x: Matrix,
    features: Matrix,
    scalars: Several,
    share: Several,
    program: Size,
    OF_B: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    PAIRED: tl.constexpr = TILE.columns == 1
    TERMS: tl.constexpr = PLAN.pulls_on_b if OF_B else PLAN.pulls_on_a
    strips, batch = tl.cdiv(own.columns, share.depth), own.rows // share.height
    plane, down, strip = place(program, share.height, strips, TILE.rows, 1)
    z, split, local = plane % batch, plane // batch, span(down, TILE.rows)
    i, zero = rows_of(z, local, share.height), zeros(own, TILE.rows, TILE.depth)
    numbers, nothing = numbers_of(scalars, zero), tl.zeros((1,), zero.dtype)
    sharpness = sharpness_of(own, i, 32) if PLAN.straight_through else zero
    by_scalars, start = (nothing, nothing, nothing), split * share.run
    for first in range(strip * share.depth, tl.minimum(strip * share.depth + share.depth, own.columns), TILE.depth):
        k, dp = first + span(0, TILE.depth), zero
        p = widen(load(own, i, k))
        step = f.step_slope(p, sharpness) if PLAN.straight_through else zero
        for done in range(start, tl.minimum(start + share.run, share.others), TILE.columns):
            j = done + span(0, TILE.columns)
            in_other = i if PAIRED else rows_of(z, j, share.others)
            q = widen(load(other, in_other, k))
            if OF_B and not PAIRED:
                of_sums, by_pairs = sums_backward(grad, sums, in_other, local, other.rows, scalars, PLAN)
            else:
                of_sums, by_pairs = sums_backward(grad, sums, i, j, own.rows, scalars, PLAN)
            if scalar_rows is not None:
                by_scalars = plus(by_scalars, _totals(by_pairs, first == 0))
            for term in tl.static_range(len(TERMS)):
                dsum = tl.trans(of_sums[TERMS[term].sum]) if OF_B and not PAIRED else of_sums[TERMS[term].sum]
                pulled = _pull(dsum, p, q, own, numbers, TERMS[term].other, PAIRED)
                dp += f.operand_backward(pulled, p, step, TERMS[term].own, numbers)
                if scalar_rows is not None and PLAN.model == f.FOLDED:
                    by_scalars = plus(by_scalars, _totals(f.operand_scalars_backward(pulled, p, TERMS[term].own), True))
        if features is not None:
            for across in range(tl.cdiv(x.columns, 32)):
                along = span(across, 32)
                if dx is not None:
                    store(
                        dx,
                        rows_of(split * strips + strip, i, own.rows),
                        along,
                        _multiply(dp, load(features, k, along), own),
                    )
                if dfeatures is not None:
                    part = rows_of(tl.program_id(0) // strips, k, own.columns)
                    store(dfeatures, part, along, _multiply(tl.trans(dp), load(x, i, along), own))
        elif dx is not None:
            store(dx, rows_of(split, i, own.rows), k, dp)
    if scalar_rows is not None:
        report(scalar_rows, program, by_scalars)


@triton.jit
def _totals(terms: Several, counted: Block) -> Several:
    theta, alpha, beta = terms
    return tl.where(counted, tl.sum(theta), 0), tl.where(counted, tl.sum(alpha), 0), tl.where(counted, tl.sum(beta), 0)


@triton.jit
def single_pass_backward_kernel(
    da: Matrix,
    db: Matrix,
    dfeatures: Matrix,
    scalar_rows: Matrix,
    grad: Matrix,
    pa: Matrix,
    pb: Matrix,
    sums: Matrix,
    a: Matrix,
    b: Matrix,
    features: Matrix,
    scalars: Several,
    of_a: Several,
    of_b: Several,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < of_a.programs:
        _side(da, dfeatures, scalar_rows, grad, sums, pa, pb, a, features, scalars, of_a, program, False, PLAN, TILE)
    else:
        _side(
            db,
            dfeatures,
            None,
            grad,
            sums,
            pb,
            pa,
            b,
            features,
            scalars,
            of_b,
            program - of_a.programs,
            True,
            PLAN,
            TILE,
        )


def division_for(problem: Problem, needs: Needs, hardware: Hardware) -> Division | None:
    """The programs' shares, if two launches should beat the pipeline's."""
    a, b, features, paired = problem.a, problem.b, problem.features, is_paired(problem)
    count = a.shape[-1] if features is None else features.shape[0]
    batch, n, m = (1, len(a), len(a)) if paired else (batch_of(a), a.shape[-2], b.shape[-2])
    division = _divide(batch, n, m, count, features is None, small_tile(problem), needs, hardware)
    return division if pays(problem, division, 0 if paired else batch * n * m * count) else None


def pays(problem: Problem, division: Division, terms: int) -> bool:
    if problem.features is None:
        return terms <= MOST_TERMS
    parts = (division.a.programs + division.b.programs) * division.tile.rows * problem.a.shape[-1]
    return terms <= MOST_TERMS and parts <= MOST_PARTS and problem.features.numel() <= LARGEST_BANK


@lru_cache(maxsize=1024)
def _divide(
    batch: int, n: int, m: int, count: int, bare: bool, tile: Tile, needs: Needs, hardware: Hardware
) -> Division:
    def share(height: int, others: int, needed: bool) -> Share:
        down = batch * tiles((height, tile.rows))
        depth = count if bare and down >= 2 * hardware.processors else tile.depth
        programs = down * tiles((count, depth))
        run = run_of(others, programs, hardware, tile.columns)
        return Share(needed * programs * tiles((others, run)), height, others, run, depth)

    (of_a, of_b), inner = (1, 1) if tile.columns == 1 else (m, n), needs.of_projections
    a, b = share(n, of_a, inner.da or needs.dscalars), share(m, of_b, inner.db)
    strips = 1 if bare else tiles((count, tile.depth))
    da, db = (strips * tiles((side.others, side.run)) for side in (a, b))
    return Division(a, b, tile, (da, db, (a.programs + b.programs) // strips, a.programs))


def backward(
    grad: Tensor, problem: Problem, saved: Saved, needs: Needs, division: Division, new: Allocate
) -> Gradients:
    a, b, features, wide = problem.a, problem.b, problem.features, accumulator(problem.a.dtype)
    gradients = new_gradients(problem, needs, a.dtype, new)
    # A gradient of one part is written in place.
    pairs = zip(gradients, division.parts, strict=True)
    parts: Any = Gradients._make([x if x is None or count == 1 else new((count, *x.shape), wide) for x, count in pairs])
    launch(
        single_pass_backward_kernel,
        division.a.programs + division.b.programs,
        a.device,
        4 if features is None and problem.plan.per_feature and a.itemsize == 4 else 8,  # or registers would spill
        1,
        da=parts.da,
        db=parts.db,
        dfeatures=parts.dfeatures,
        scalar_rows=parts.dscalars,
        grad=grad,
        pa=a if features is None else saved.pa,
        pb=b if features is None else saved.pb,
        sums=saved.sums,
        a=a,
        b=b,
        features=features,
        scalars=problem,
        of_a=division.a,
        of_b=division.b,
        PLAN=problem.plan,
        TILE=division.tile,
    )
    add_up([(out, own) for out, own in zip(gradients, parts, strict=True) if out is not None and out is not own])
    return gradients
