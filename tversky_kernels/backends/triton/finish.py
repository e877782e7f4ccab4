"""From the sums over features [statistics, pairs] to scores or measures, and back.

CODES is a plan's (intersection, difference, model), and SLOTS says which plane holds each of the six sums.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels import formulas
from tversky_kernels.backends.base import Scalars
from tversky_kernels.backends.triton.blocks import Block, Pointer, Several, Size, f, load_scalars, report, span, widen
from tversky_kernels.backends.triton.launch import launch, tiles, wide
from tversky_kernels.plan import Plan

PAIRS = 512  # for each program


@triton.jit
def _plane(stack: Pointer, index: Block, inside: Block, pairs: Size, PLANE: tl.constexpr) -> Block:
    return widen(tl.load(stack + tl.cast(pairs, tl.int64) * PLANE + index, inside & (PLANE >= 0), 0.0))


@triton.jit
def _six_sums(sums: Pointer, index: Block, inside: Block, pairs: Size, SLOTS: tl.constexpr) -> tuple[Block, ...]:
    six = ()
    for place in tl.static_range(6):
        six = six + (_plane(sums, index, inside, pairs, SLOTS[place]),)  # type: ignore[assignment]  # noqa: RUF005
    return six


@triton.jit
def store_planes(
    stack: Pointer, index: Block, inside: Block, pairs: Size, blocks: Several, SLOTS: tl.constexpr
) -> None:
    for place in tl.static_range(len(SLOTS)):
        if SLOTS[place] >= 0:
            tl.store(stack + tl.cast(pairs, tl.int64) * SLOTS[place] + index, blocks[place], inside)


@triton.jit
def store_scores(
    out: Pointer,
    index: Block,
    column: Block,
    inside: Block,
    pairs: Size,
    six: Several,
    scalars: Several,
    bias: Pointer,
    smoothing: Block,
    scale: Block,
    CODES: tl.constexpr,
) -> None:
    """The epilogue of every forward kernel."""
    if CODES[2] == f.MEASURES:
        store_planes(out, index, inside, pairs, f.measure(six, CODES[0], CODES[1]), (0, 1, 2))
    else:
        value = six[0]
        if CODES[2] != f.FOLDED:
            measured = f.measure(six, CODES[0], CODES[1])
            value = f.score(measured, CODES[2], scalars[0], scalars[1], scalars[2], tl.full((), smoothing, value.dtype))
        value *= tl.full((), scale, value.dtype)
        if bias is not None:
            value += tl.load(bias + column, inside, 0.0).to(value.dtype)
        tl.store(out + index, value, inside)


@triton.jit
def finish_kernel(
    out: Pointer,
    sums: Pointer,
    scalars: Several,
    bias: Pointer,
    smoothing: tl.float64,
    scale: tl.float64,
    pairs: Size,
    m: Size,
    CODES: tl.constexpr,
    SLOTS: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index = span(tl.program_id(0), PAIRS)
    inside = index < pairs
    six = _six_sums(sums, index, inside, pairs, SLOTS)
    store_scores(out, index, index % m, inside, pairs, six, load_scalars(scalars, WIDE), bias, smoothing, scale, CODES)


@triton.jit
def finish_backward_kernel(
    out: Pointer,
    dscalars: Pointer,
    grad: Pointer,
    sums: Pointer,
    scalars: Several,
    smoothing: tl.float64,
    scale: tl.float64,
    pairs: Size,
    CODES: tl.constexpr,
    SLOTS: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index = span(tl.program_id(0), PAIRS)
    inside = index < pairs
    six, upstream = _six_sums(sums, index, inside, pairs, SLOTS), _plane(grad, index, inside, pairs, 0)
    if CODES[2] == f.MEASURES:
        of_measures = upstream, _plane(grad, index, inside, pairs, 1), _plane(grad, index, inside, pairs, 2)
    else:
        theta, alpha, beta = load_scalars(scalars, WIDE)
        measured, factor = f.measure(six, CODES[0], CODES[1]), tl.full((), scale, WIDE)
        of_measures, terms = f.score_backward(
            upstream, measured, CODES[2], theta, alpha, beta, tl.full((), smoothing, WIDE)
        )
        report(dscalars, (terms[0] * factor, terms[1] * factor, terms[2] * factor))
    store_planes(out, index, inside, pairs, f.measure_backward(of_measures, six, CODES[0], CODES[1]), SLOTS)


def plan_constants(plan: Plan, like: Tensor) -> dict[str, Any]:
    return {"CODES": (plan.intersection, plan.difference, plan.model), "SLOTS": plan.slots, "WIDE": wide(like.dtype)}


def finish(out: Tensor, sums: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan) -> Tensor:
    pairs = sums.shape[1:].numel()
    arguments = out, sums, scalars, bias, plan.smoothing, plan.scale, pairs, sums.shape[-1]
    launch(finish_kernel, tiles((pairs, PAIRS)), *arguments, PAIRS=PAIRS, **plan_constants(plan, sums))
    return out


def finish_backward(out: Tensor, grad: Tensor, sums: Tensor, scalars: Scalars, plan: Plan) -> Tensor | None:
    """Fill `out`, and return the scalars' gradients."""
    pairs = sums.shape[1:].numel()
    programs = tiles((pairs, PAIRS))
    dscalars = None if plan.model == formulas.MEASURES else sums.new_empty((programs, 3))
    arguments = out, dscalars, grad, sums, scalars, plan.smoothing, plan.scale, pairs
    launch(finish_backward_kernel, programs, *arguments, PAIRS=PAIRS, **plan_constants(plan, sums))
    return None if dscalars is None else dscalars.sum(0)
