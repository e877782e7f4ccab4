"""From the sums over features to scores or measures, and back. A stack is its planes, each `height` rows high."""

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.triton.blocks import (
    Block,
    Matrix,
    Several,
    Size,
    Tile,
    f,
    load,
    numbers_of,
    place,
    report,
    rows_of,
    span,
    store,
    widen,
)
from tversky_kernels.backends.triton.launch import fit, launch, tiles
from tversky_kernels.core import formulas, plan
from tversky_kernels.core.values import Problem

PAIRS = 512  # for each program
NO_PLANE = tl.constexpr(plan.NO_PLANE)


@triton.jit
def _plane(stack: Matrix, i: Block, j: Block, height: Size, PLANE: tl.constexpr) -> Block:
    block = widen(load(stack, tl.cast(height, tl.int64) * (0 if PLANE == NO_PLANE else PLANE) + i, j))
    return tl.zeros_like(block) if PLANE == NO_PLANE else block


@triton.jit
def _six_sums(sums: Matrix, i: Block, j: Block, height: Size, PLANES: tl.constexpr) -> Several:
    six = ()
    for index in tl.static_range(6):
        six = six + (_plane(sums, i, j, height, PLANES[index]),)  # type: ignore[assignment]  # noqa: RUF005
    return six


@triton.jit
def store_planes(stack: Matrix, i: Block, j: Block, height: Size, blocks: Several, PLANES: tl.constexpr) -> None:
    for index in tl.static_range(len(PLANES)):
        if PLANES[index] != NO_PLANE:
            store(stack, tl.cast(height, tl.int64) * PLANES[index] + i, j, blocks[index])


@triton.jit
def store_scores(
    out: Matrix, i: Block, j: Block, six: Several, numbers: Several, bias: Matrix, PLAN: tl.constexpr
) -> Block:
    """The epilogue of every forward kernel. It returns the scores as stored."""
    value, _least, _a_shared, _b_shared, _a_alone, _b_alone = six
    if PLAN.model == f.MEASURES:
        store_planes(out, i, j, out.rows // 3, f.measure(six, PLAN.intersection, PLAN.difference), (0, 1, 2))
    else:
        if PLAN.model != f.FOLDED:
            value = f.score(f.measure(six, PLAN.intersection, PLAN.difference), PLAN.model, numbers)
        value *= numbers.scale
        if bias is not None:
            value += tl.load(bias.pointer + j, j < bias.columns, 0).to(value.dtype)[None, :]
        store(out, i, j, value)
    return value.to(out.pointer.dtype.element_ty)


@triton.jit
def sums_backward(
    grad: Matrix, sums: Matrix, i: Block, j: Block, height: Size, scalars: Several, PLAN: tl.constexpr
) -> Several:
    """The gradients of a block's six sums, and the scaled terms of the scalars'."""
    upstream = _plane(grad, i, j, height, 0)
    zero = tl.zeros_like(upstream)
    of_sums, by_scalars = (upstream, zero, zero, zero, zero, zero), (zero, zero, zero)
    if PLAN.model != f.FOLDED:
        six = _six_sums(sums, i, j, height, PLAN.planes)
        if PLAN.model == f.MEASURES:
            of_measures = upstream, _plane(grad, i, j, height, 1), _plane(grad, i, j, height, 2)
        else:
            measured, numbers = f.measure(six, PLAN.intersection, PLAN.difference), numbers_of(scalars, upstream)
            of_measures, terms = f.score_backward(upstream, measured, PLAN.model, numbers)
            theta, alpha, beta = terms
            by_scalars = theta * numbers.scale, alpha * numbers.scale, beta * numbers.scale
        of_sums = f.measure_backward(of_measures, six, PLAN.intersection, PLAN.difference)
    return of_sums, by_scalars


@triton.jit
def _block(height: Size, columns: Size, TILE: tl.constexpr) -> tuple[Block, Block]:
    _, down, across = place(tl.program_id(0), height, columns, TILE.rows, TILE.columns)
    return rows_of(0, span(down, TILE.rows), height), span(across, TILE.columns)


@triton.jit
def finish_kernel(
    out: Matrix, sums: Matrix, bias: Matrix, scalars: Several, height: Size, PLAN: tl.constexpr, TILE: tl.constexpr
) -> None:
    i, j = _block(height, out.columns, TILE)
    six = _six_sums(sums, i, j, height, PLAN.planes)
    store_scores(out, i, j, six, numbers_of(scalars, six[0]), bias, PLAN)


@triton.jit
def finish_backward_kernel(
    out: Matrix,
    scalar_rows: Matrix,
    grad: Matrix,
    sums: Matrix,
    scalars: Several,
    height: Size,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    i, j = _block(height, out.columns, TILE)
    of_sums, by_scalars = sums_backward(grad, sums, i, j, height, scalars, PLAN)
    store_planes(out, i, j, height, of_sums, PLAN.planes)
    if scalar_rows is not None:
        report(scalar_rows, tl.program_id(0), by_scalars)


def _cover(problem: Problem) -> tuple[int, dict[str, object]]:
    height, columns = problem.a.shape[:-1].numel(), problem.b.shape[-2]
    tile = Tile(PAIRS // fit(columns, 1, 128), fit(columns, 1, 128))
    programs = tiles((height, tile.rows), (columns, tile.columns))
    return programs, {"scalars": problem, "height": height, "PLAN": problem.plan, "TILE": tile}


def finish(out: Tensor, sums: Tensor, problem: Problem) -> None:
    programs, common = _cover(problem)
    launch(finish_kernel, programs, out.device, out=out, sums=sums, bias=problem.bias, **common)


def finish_backward(out: Tensor, grad: Tensor, sums: Tensor, problem: Problem) -> Tensor | None:
    """Fill `out`, and return the rows of the scalars' gradients."""
    programs, common = _cover(problem)
    rows = None if problem.plan.model == formulas.MEASURES else sums.new_empty((programs, 3))
    launch(finish_backward_kernel, programs, out.device, out=out, scalar_rows=rows, grad=grad, sums=sums, **common)
    return rows
