"""From projections p [rows, K] to the operands of the products, and from the operands' gradients back to p's."""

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
    report,
    span,
    store,
    widen,
    zeros,
)
from tversky_kernels.backends.triton.launch import fit, launch, tiles
from tversky_kernels.core.plan import Kinds
from tversky_kernels.core.values import Problem, accumulator

ELEMENTS = 1024  # for each program, at a time


@triton.jit
def _write(
    outs: Several, p: Matrix, scalars: Several, down: Size, k: Block, KINDS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    i = span(down, ROWS)
    block = widen(load(p, i, k))
    for term in tl.static_range(len(KINDS)):
        store(outs[term], i, k, f.operand(block, KINDS[term], numbers_of(scalars, block)))


@triton.jit
def operands_kernel(
    of_a: Several,
    of_b: Several,
    a: Matrix,
    b: Matrix,
    scalars: Several,
    a_tiles: Size,
    A: tl.constexpr,
    B: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Both sides in one launch. A and B are the kinds of their operands."""
    across = tl.cdiv(a.columns, TILE.columns)
    down, k = tl.program_id(0) // across, span(tl.program_id(0) % across, TILE.columns)
    if down < a_tiles:
        _write(of_a, a, scalars, down, k, A, TILE.rows)
    else:
        _write(of_b, b, scalars, down - a_tiles, k, B, TILE.rows)


@triton.jit
def sharpness_of(p: Matrix, i: Block, COLUMNS: tl.constexpr) -> Block:
    squares = zeros(p, i.shape[0], COLUMNS)
    for across in range(tl.cdiv(p.columns, COLUMNS)):
        block = widen(load(p, i, span(across, COLUMNS)))
        squares += block * block
    return f.step_sharpness(tl.sum(squares, 1) / p.columns)[:, None]


@triton.jit
def plus(totals: Several, terms: Several) -> Several:
    return totals[0] + terms[0], totals[1] + terms[1], totals[2] + terms[2]


@triton.jit
def chain_kernel(
    out: Matrix,
    scalar_rows: Matrix,
    pulled: Several,
    p: Matrix,
    scalars: Several,
    KINDS: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    i, zero = span(tl.program_id(0), TILE.rows), zeros(p, TILE.rows, TILE.columns)
    numbers, by_scalars = numbers_of(scalars, zero), (zero, zero, zero)
    sharpness = sharpness_of(p, i, TILE.columns) if PLAN.straight_through else zero
    for across in range(tl.cdiv(p.columns, TILE.columns)):
        k, total = span(across, TILE.columns), zero
        block = widen(load(p, i, k))
        step = f.step_slope(block, sharpness) if PLAN.straight_through else zero
        for term in tl.static_range(len(KINDS)):
            grad = widen(load(pulled[term], i, k)) * numbers.scale
            total += f.operand_backward(grad, block, step, KINDS[term], numbers)
            if scalar_rows is not None:
                by_scalars = plus(by_scalars, f.operand_scalars_backward(grad, block, KINDS[term]))
        store(out, i, k, total)
    if scalar_rows is not None:
        report(scalar_rows, tl.program_id(0), by_scalars)


def _tile(p: Tensor) -> Tile:
    columns = fit(p.shape[-1], 16, 256)
    return Tile(ELEMENTS // columns, columns)


def _apart(groups: list[tuple[Kinds, Tensor]]) -> tuple[Kinds, list[Tensor]]:
    """One matrix for each kind."""
    parts = [part for kinds, x in groups for part in (x.chunk(len(kinds), -1) if len(kinds) > 1 else [x])]
    return tuple(kind for kinds, _ in groups for kind in kinds), parts


def write(of_a: dict[Kinds, Tensor], of_b: dict[Kinds, Tensor], problem: Problem) -> None:
    (a_kinds, a_outs), (b_kinds, b_outs), a, b = _apart([*of_a.items()]), _apart([*of_b.items()]), problem.a, problem.b
    tile = _tile(a)
    a_tiles, b_tiles = (
        tiles((p.shape[:-1].numel() if outs else 0, tile.rows)) for p, outs in ((a, a_outs), (b, b_outs))
    )
    # A side with no operands is not read.
    tensors = {"of_a": a_outs, "of_b": b_outs, "a": a if a_outs else b, "b": b if b_outs else a, "scalars": problem}
    if programs := (a_tiles + b_tiles) * tiles((a.shape[-1], tile.columns)):
        launch(operands_kernel, programs, a.device, **tensors, a_tiles=a_tiles, A=a_kinds, B=b_kinds, TILE=tile)


def chain(
    out: Tensor, pulled: list[tuple[Kinds, Tensor]], p: Tensor, problem: Problem, has_scalars: bool
) -> Tensor | None:
    """Fill `out`, and return the rows of the scalars' gradients."""
    (kinds, grads), tile = _apart(pulled), _tile(p)
    programs = tiles((p.shape[:-1].numel(), tile.rows))
    rows = p.new_empty((programs, 3), dtype=accumulator(p.dtype)) if has_scalars else None
    tensors = {"out": out, "scalar_rows": rows, "pulled": grads, "p": p, "scalars": problem}
    launch(chain_kernel, programs, p.device, **tensors, KINDS=kinds, PLAN=problem.plan, TILE=tile)
    return rows
