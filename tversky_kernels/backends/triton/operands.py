"""From projections p [rows, K] to the operands of the products, and from the operands' gradients back to p's."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.base import Scalars, accumulator
from tversky_kernels.backends.triton.blocks import (
    Pointer,
    Several,
    Size,
    f,
    load,
    load_scalars,
    place,
    report,
    span,
    store,
    widen,
)
from tversky_kernels.backends.triton.launch import fit, launch, tiles, wide
from tversky_kernels.plan import HOLDS_SCALARS, Plan

ELEMENTS = 1024  # for each program, at a time


@triton.jit
def operands_kernel(
    out: Pointer,
    p: Pointer,
    scalars: Several,
    rows: Size,
    width: Size,
    KINDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    _, down, across = place(rows, width, ROWS, COLUMNS)
    i, k = span(down, ROWS), span(across, COLUMNS)
    theta, alpha, beta = load_scalars(scalars, WIDE)
    block = widen(load(p, i, k, rows, width))
    for slot in tl.static_range(len(KINDS)):
        value = f.operand(block, KINDS[slot], theta, alpha, beta)
        store(out, i * len(KINDS) + slot, k, tl.cast(rows, tl.int64) * len(KINDS), width, value)


@triton.jit
def chain_kernel(
    out: Pointer,
    dscalars: Pointer,
    pulled: Pointer,
    p: Pointer,
    dp: Pointer,
    scalars: Several,
    scale: tl.float64,
    rows: Size,
    width: Size,
    KIND: tl.constexpr,
    STRAIGHT_THROUGH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    i = span(tl.program_id(0), ROWS)
    theta, alpha, beta = load_scalars(scalars, WIDE)
    zero = tl.zeros((ROWS, COLUMNS), WIDE)
    if STRAIGHT_THROUGH:
        squares = zero
        for across in range(tl.cdiv(width, COLUMNS)):
            block = widen(load(p, i, span(across, COLUMNS), rows, width))
            squares += block * block
        sharpness = f.step_sharpness(tl.sum(squares, 1) / width)[:, None]

    by_theta, by_alpha, by_beta = zero, zero, zero
    for across in range(tl.cdiv(width, COLUMNS)):
        k = span(across, COLUMNS)
        block, grad = widen(load(p, i, k, rows, width)), load(pulled, i, k, rows, width) * tl.full((), scale, WIDE)
        step = f.step_slope(block, sharpness) if STRAIGHT_THROUGH else zero
        value = f.operand_backward(grad, block, step, KIND, theta, alpha, beta)
        if dp is not None:
            value += load(dp, i, k, rows, width)
        store(out, i, k, rows, width, value)
        if dscalars is not None:
            terms = f.operand_scalars_backward(grad, block, KIND)
            by_theta, by_alpha, by_beta = by_theta + terms[0], by_alpha + terms[1], by_beta + terms[2]
    if dscalars is not None:
        report(dscalars, (by_theta, by_alpha, by_beta))


def _tile(p: Tensor) -> dict[str, Any]:
    columns = fit(p.shape[-1], 16, 256)
    return {"ROWS": ELEMENTS // columns, "COLUMNS": columns, "WIDE": wide(p.dtype)}


def operands(p: Tensor, kinds: tuple[int, ...], scalars: Scalars) -> Tensor:
    rows, width, tile = p.shape[:-1].numel(), p.shape[-1], _tile(p)
    out = p.new_empty((*p.shape[:-1], len(kinds) * width))
    programs = tiles((rows, tile["ROWS"]), (width, tile["COLUMNS"]))
    launch(operands_kernel, programs, out, p, scalars, rows, width, KINDS=kinds, **tile)
    return out


def chain(
    out: Tensor, pulled: Tensor, p: Tensor, kind: int, dp: Tensor | None, scalars: Scalars, plan: Plan
) -> Tensor | None:
    """Fill `out`, and return the scalars' gradients if the operand holds them."""
    rows, tile = p.shape[:-1].numel(), _tile(p)
    programs = tiles((rows, tile["ROWS"]))
    dscalars = p.new_empty((programs, 3), dtype=accumulator(p.dtype)) if kind in HOLDS_SCALARS else None
    tensors = out, dscalars, pulled, p, dp, scalars
    launch(
        chain_kernel,
        programs,
        *tensors,
        plan.scale,
        rows,
        p.shape[-1],
        KIND=kind,
        STRAIGHT_THROUGH=plan.straight_through,
        **tile,
    )
    return None if dscalars is None else dscalars.sum(0)
