"""The whole forward pass in one launch: project, mask, sum over features and score.

    out[z, i, j] = finish(Σ_k left(a[z, i]·f_k)·right(b[z, j]·f_k) for each statistic)

Each program projects its own rows again, and nothing else is stored unless backward will need it. With no bank, a and
b are the projections. With PAIRED, row i meets row i alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.base import Forward, Scalars, accumulator, batch_of, pairs_shape
from tversky_kernels.backends.triton.blocks import (
    Block,
    Pointer,
    Several,
    Size,
    dot,
    f,
    load,
    load_scalars,
    place,
    span,
    store,
)
from tversky_kernels.backends.triton.finish import plan_constants, store_planes, store_scores
from tversky_kernels.backends.triton.launch import Hardware, launch, precision, tiles
from tversky_kernels.plan import Plan

ROWS, COLUMNS, DEPTH = 32, 16, 32
# A program works through the whole bank by itself, which a large bank makes slower than extra launches.
LARGEST_BANK = 1 << 15


@triton.jit
def _project(
    x: Pointer,
    features: Pointer,
    i: Block,
    k: Block,
    rows: Size,
    width: Size,
    count: Size,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Block:
    """Rounded to the input's dtype, as the project-once path stores them."""
    if features is None:
        block = load(x, i, k, rows, width)
    else:
        total = tl.zeros((i.shape[0], k.shape[0]), WIDE)
        for step in range(tl.cdiv(width, 32)):
            along = span(step, 32)
            total = dot(
                load(x, i, along, rows, width), tl.trans(load(features, k, along, count, width)), total, PRECISION
            )
        block = total.to(x.dtype.element_ty)
    return block


@triton.jit
def _add_terms(
    total: Block,
    pa: Block,
    pb: Block,
    scalars: Several,
    TERMS: tl.constexpr,
    PAIRED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Block:
    """TERMS is a statistic's operand kinds: left, right, left, right."""
    for term in tl.static_range(0, len(TERMS), 2):
        a = f.operand(pa.to(total.dtype), TERMS[term], scalars[0], scalars[1], scalars[2])
        b = f.operand(pb.to(total.dtype), TERMS[term + 1], scalars[0], scalars[1], scalars[2])
        if PAIRED:
            total += tl.sum(f.feature_term(a, b, TERMS[term]) if TERMS[term] >= f.LEAST else a * b, 1)[:, None]
        elif TERMS[term] >= f.LEAST:
            total += tl.sum(f.feature_term(a[:, None, :], b[None, :, :], TERMS[term]), 2)
        else:
            total = dot(a.to(pa.dtype), tl.trans(b.to(pb.dtype)), total, PRECISION)
    return total


@triton.jit
def single_pass_kernel(
    out: Pointer,
    sums: Pointer,
    pa: Pointer,
    pb: Pointer,
    a: Pointer,
    b: Pointer,
    features: Pointer,
    scalars: Several,
    bias: Pointer,
    smoothing: tl.float64,
    scale: tl.float64,
    sizes: Several,
    STATISTICS: tl.constexpr,
    CODES: tl.constexpr,
    SLOTS: tl.constexpr,
    PAIRED: tl.constexpr,
    TILE: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    pairs, n, m, width, count = sizes
    z, down, across = place(n, m, TILE[0], TILE[1])
    i, j = span(down, TILE[0]), span(across, TILE[1])
    b_index, b_rows = i if PAIRED else j, n if PAIRED else m
    values = load_scalars(scalars, WIDE)
    zero = tl.zeros((TILE[0], TILE[1]), WIDE)
    core, least, a_shared, b_shared, a_alone, b_alone = zero, zero, zero, zero, zero, zero
    for step in range(tl.cdiv(count, TILE[2])):
        k = span(step, TILE[2])
        x = _project(a + z * n * width, features, i, k, n, width, count, WIDE, PRECISION)
        y = _project(b + z * m * width, features, b_index, k, b_rows, width, count, WIDE, PRECISION)
        if pa is not None:
            # One tile along the other axis writes each projection.
            store(pa + z * n * count, i, k, tl.where(across == 0, n, 0), count, x)
            store(pb + z * m * count, b_index, k, tl.where((down == 0) | PAIRED, b_rows, 0), count, y)
        core = _add_terms(core, x, y, values, STATISTICS[0], PAIRED, PRECISION)
        least = _add_terms(least, x, y, values, STATISTICS[1], PAIRED, PRECISION)
        a_shared = _add_terms(a_shared, x, y, values, STATISTICS[2], PAIRED, PRECISION)
        b_shared = _add_terms(b_shared, x, y, values, STATISTICS[3], PAIRED, PRECISION)
        a_alone = _add_terms(a_alone, x, y, values, STATISTICS[4], PAIRED, PRECISION)
        b_alone = _add_terms(b_alone, x, y, values, STATISTICS[5], PAIRED, PRECISION)

    six = core, least, a_shared, b_shared, a_alone, b_alone
    index, inside = (z * n + i[:, None]) * m + j[None, :], (i[:, None] < n) & (j[None, :] < m)
    if sums is not None:
        store_planes(sums, index, inside, pairs, six, SLOTS)
    store_scores(out, index, j[None, :], inside, pairs, six, values, bias, smoothing, scale, CODES)


def is_paired(a: Tensor, b: Tensor) -> bool:
    return a.shape[-2] == b.shape[-2] == 1 and a.dim() == 3


def pays(a: Tensor, b: Tensor, features: Tensor | None, hardware: Hardware) -> bool:
    """Whether one launch should beat several: little work for each program, and little of it repeated."""
    if is_paired(a, b):
        return features is None or features.numel() <= LARGEST_BANK
    programs = batch_of(a) * tiles((a.shape[-2], ROWS), (b.shape[-2], COLUMNS))
    serial_work = a.shape[-1] * ROWS if features is None else features.numel()
    return serial_work <= LARGEST_BANK and (programs <= 4 * hardware.processors or b.shape[-2] <= COLUMNS)


def forward(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    scalars: Scalars,
    bias: Tensor | None,
    plan: Plan,
    dtype: torch.dtype,
    keep: bool,
) -> Forward:
    pairs, paired, width = pairs_shape(a, b), is_paired(a, b), a.shape[-1]
    batch, n, m = (1, len(a), 1) if paired else (batch_of(a), *pairs[-2:])
    count = width if features is None else len(features)
    out = a.new_empty((*plan.output_axes, *pairs), dtype=dtype)
    sums = a.new_empty((len(plan.statistics), *pairs), dtype=accumulator(a.dtype)) if keep and not plan.folded else None
    pa, pb = (x.new_empty((*x.shape[:-1], count)) if keep and features is not None else None for x in (a, b))
    tile = ROWS, 1 if paired else COLUMNS, DEPTH // 2 if plan.per_feature or a.itemsize == 8 else DEPTH
    launch(
        single_pass_kernel,
        batch * tiles((n, tile[0]), (m, tile[1])),
        *(out, sums, pa, pb, a, b, features, scalars, bias, plan.smoothing, plan.scale),
        (batch * n * m, n, m, width, count),
        STATISTICS=tuple(sum(plan.statistics[slot], ()) if slot >= 0 else () for slot in plan.slots),
        PAIRED=paired,
        TILE=tile,
        PRECISION=precision(a.dtype),
        num_warps=8 if plan.per_feature or a.itemsize > 2 else 4,
        num_stages=2,
        **plan_constants(plan, a),
    )
    return Forward(out, a if pa is None else pa, b if pb is None else pb, sums)
