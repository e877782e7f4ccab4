"""The whole forward pass in one launch: project, mask, sum over features and score.

    out[z, i, j] = finish(Σ_k own(a[z, i]·f_k)·other(b[z, j]·f_k) for each statistic)

Each program projects its own rows again, and nothing else is stored unless backward will need it. With no bank, a and
b are the projections, and each is masked in registers. With PAIRED, row i meets row i alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.triton.blocks import (
    NO_ROW,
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
    rows_of,
    span,
    store,
    zeros,
)
from tversky_kernels.backends.triton.finish import store_planes, store_scores
from tversky_kernels.backends.triton.launch import Hardware, launch, tiles
from tversky_kernels.backends.triton.ranking import store_peaks
from tversky_kernels.core.values import Problem, Scored, batch_of

# A program works through the whole bank by itself, which a large bank makes slower than extra launches.
LARGEST_BANK = 1 << 15
FEW_QUERIES = 16


@triton.jit
def _project(x: Matrix, features: Matrix, i: Block, k: Block) -> Block:
    """Rounded to the input's dtype, as the project-once path stores them."""
    if features is None:
        block = load(x, i, k)
    else:
        total = zeros(x, i.shape[0], k.shape[0])
        for step in range(tl.cdiv(x.columns, 32)):
            total = dot(load(x, i, span(step, 32)), tl.trans(load(features, k, span(step, 32))), total)
        block = total.to(x.pointer.dtype.element_ty)
    return block


@triton.jit
def _add_terms(
    total: Block, pa: Block, pb: Block, numbers: Several, SUM: tl.constexpr, TERMS: tl.constexpr, PAIRED: tl.constexpr
) -> Block:
    for index in tl.static_range(len(TERMS)):
        if TERMS[index].sum == SUM:
            a = f.operand(pa.to(total.dtype), TERMS[index].own, numbers)
            b = f.operand(pb.to(total.dtype), TERMS[index].other, numbers)
            if TERMS[index].own != f.LEAST and TERMS[index].own != f.SOFT_LEAST:
                total = (
                    total + tl.sum(a * b, 1)[:, None]
                    if PAIRED
                    else dot(a.to(pa.dtype), tl.trans(b.to(pb.dtype)), total)
                )
            elif PAIRED:
                total += tl.sum(f.feature_term(a, b, TERMS[index].own), 1)[:, None]
            else:
                total += tl.sum(f.feature_term(a[:, None, :], b[None, :, :], TERMS[index].own), 2)
    return total


@triton.jit
def single_pass_kernel(
    out: Matrix,
    pa: Matrix,
    pb: Matrix,
    sums: Matrix,
    peaks: Matrix,
    a: Matrix,
    b: Matrix,
    features: Matrix,
    bias: Matrix,
    scalars: Several,
    n: Size,
    PLAN: tl.constexpr,
    PAIRED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Neighbouring programs share a tile of b, so it leaves memory once.
    z, across, down = place(tl.program_id(0), out.columns, n, TILE.columns, TILE.rows)
    i, j = rows_of(z, span(down, TILE.rows), n), span(across, TILE.columns)
    in_b, zero = i if PAIRED else rows_of(z, j, out.columns), zeros(a, TILE.rows, TILE.columns)
    numbers, six = numbers_of(scalars, zero), (zero, zero, zero, zero, zero, zero)
    for step in range(tl.cdiv(a.columns if features is None else features.rows, TILE.depth)):
        k = span(step, TILE.depth)
        x, y = _project(a, features, i, k), _project(b, features, in_b, k)
        if pa is not None:
            # One tile along the other axis writes each projection.
            store(pa, tl.where(across == 0, i, NO_ROW), k, x)
            store(pb, tl.where((down == 0) | PAIRED, in_b, NO_ROW), k, y)
        added = ()
        for index in tl.static_range(6):
            added = added + (_add_terms(six[index], x, y, numbers, index, PLAN.terms, PAIRED),)  # type: ignore[assignment]  # noqa: RUF005
        six = added  # type: ignore[assignment]
    if sums is not None:
        store_planes(sums, i, j, a.rows, six, PLAN.planes)
    scores = store_scores(out, i, j, six, numbers, bias, PLAN)
    if peaks is not None:
        store_peaks(peaks, i, across, scores, j < out.columns)


def is_paired(problem: Problem) -> bool:
    return problem.a.shape[1:-1] == problem.b.shape[1:-1] == (1,)


def tile_for(problem: Problem, hardware: Hardware, ranked: bool = False) -> Tile | None:
    """A tile, if one launch should beat several: with little work for each program, or with operands used once."""
    a, features, (*_, n, width), m = problem.a, problem.features, problem.a.shape, problem.b.shape[-2]
    small = small_tile(problem)
    if is_paired(problem):
        return small if features is None or features.numel() <= LARGEST_BANK else None
    if features is None and m > 4 * small.columns and small.depth == 32:
        if n <= FEW_QUERIES:
            return Tile(FEW_QUERIES, 64, 128 // a.itemsize)
        if ranked and a.itemsize == 2:
            return Tile(64, 128 if problem.plan.folded else 32, 32)
    programs = batch_of(a) * tiles((n, small.rows), (m, small.columns))
    serial_work = width * 32 if features is None else features.numel()
    fits = programs <= 4 * hardware.processors or m <= small.columns or (features is None and n <= FEW_QUERIES)
    return small if serial_work <= LARGEST_BANK and fits else None


def small_tile(problem: Problem) -> Tile:
    depth = 16 if problem.plan.per_feature or problem.a.itemsize == 8 else 32
    return Tile(32, 1, depth) if is_paired(problem) else Tile(16 if problem.plan.per_feature else 32, 16, depth)


def forward(scored: Scored, problem: Problem, tile: Tile, peaks: Tensor | None = None) -> Scored:
    a, b, paired = problem.a, problem.b, tile.columns == 1
    batch, n = (1, len(a)) if paired else (batch_of(a), a.shape[-2])
    launch(
        single_pass_kernel,
        batch * tiles((n, tile.rows), (b.shape[-2], tile.columns)),
        a.device,
        8 if problem.plan.per_feature or a.itemsize > 2 or tile.rows > 32 else 4,
        out=scored.out,
        pa=scored.saved.pa,
        pb=scored.saved.pb,
        sums=scored.saved.sums,
        peaks=peaks,
        a=a,
        b=b,
        features=problem.features,
        bias=problem.bias,
        scalars=problem,
        n=n,
        PLAN=problem.plan,
        PAIRED=paired,
        TILE=tile,
    )
    return scored
