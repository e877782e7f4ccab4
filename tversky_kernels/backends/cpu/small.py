"""When to take the single pass, and launching it."""

import torch
from torch import Tensor

from tversky_kernels.backends.cpu.buffers import empty, scalar_rows
from tversky_kernels.backends.cpu.reductions import TILE_COLUMNS, TILE_ROWS
from tversky_kernels.backends.cpu.settings import make_settings
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.single_pass import backward_kernel, forward_kernel
from tversky_kernels.core.plan import MINIMA, SOFT_MINIMA
from tversky_kernels.core.values import (
    Gradients,
    Needs,
    Problem,
    Saved,
    Scored,
    accumulator,
    batch_of,
    new_gradients,
    new_scores,
)

SMALL_PROJECTION = 1 << 26  # multiply-adds
SMALL_COMPARISON = 1 << 21
THIN = 32  # rows
MANY_FEATURES, FEW_FEATURES = 128, 32


def pays(problem: Problem, narrow: bool) -> bool:
    """A library product needs its operands written out, which only pays when each is used many times.

    The single pass ends each pair with a sum across lanes, so it wants many features. It computes in float32, where
    the library is twice as fast on `narrow` operands.
    """
    a, b, features = problem.a, problem.b, problem.features
    n, m, k = a.shape[-2], b.shape[-2], a.shape[-1] if features is None else features.shape[0]
    if features is not None and (a.numel() + b.numel()) * k > SMALL_PROJECTION:
        return False
    if k < MANY_FEATURES:
        return n * m * k <= SMALL_COMPARISON or min(n, m) <= THIN // 4
    return n * m * k <= SMALL_COMPARISON * (2 if narrow else 16) or min(n, m) <= THIN


def forward(problem: Problem, dtype: torch.dtype) -> Scored:
    a, b, features, statistics = problem.a, problem.b, problem.features, problem.plan.statistics
    out, (pa, pb, sums) = scored = new_scores(problem, dtype, True, empty)
    if pa is None or pb is None:
        pa, pb = a, b
    if sums is None:
        sums = out if dtype == accumulator(a.dtype) else empty(out.shape, accumulator(a.dtype))
    kernel = forward_kernel(MINIMA in statistics, SOFT_MINIMA in statistics, *_tile(problem))
    kernel(_threads(a, b, pa), batch_of(a), out, sums, pa, pb, a, b, features, problem.bias, make_settings(problem))
    return scored


def backward(grad: Tensor, problem: Problem, saved: Saved, needs: Needs) -> Gradients:
    a, b, features, plan, (pa, pb, sums) = problem.a, problem.b, problem.features, problem.plan, saved
    if features is None or pa is None or pb is None:
        pa, pb = a, b
    wide, threads = accumulator(a.dtype), _threads(a, b, pa)
    dpa = empty(pa.shape, wide) if needs.da or needs.dfeatures or (needs.dscalars and plan.folded) else None
    dpb = empty(pb.shape, wide) if needs.db or needs.dfeatures else None
    da, db, dfeatures, _ = new_gradients(
        problem, Needs() if features is None else Needs(needs.da, needs.db, needs.dfeatures), wide, empty
    )
    dscalars = scalar_rows(threads, wide) if needs.dscalars else None
    scratch = empty((max(pa.numel(), pb.numel()) + (0 if sums is None else sums.numel()),), wide)
    inputs = grad if grad.dtype == wide else grad.to(wide), sums, pa, pb, a, b, features, make_settings(problem)
    vectors = TILE_COLUMNS if pa.shape[-1] > FEW_FEATURES else 2
    kernel = backward_kernel(MINIMA in plan.statistics, SOFT_MINIMA in plan.statistics, _tile(problem)[0], vectors)
    kernel(threads, batch_of(a), scratch, dpa, dpb, da, db, dfeatures, dscalars, *inputs)
    if features is None:
        da, db = dpa if needs.da else None, dpb
    return Gradients(
        da, db, dfeatures, dscalars if dscalars is None else dscalars.sum(0) if threads > 1 else dscalars[0]
    )


def _tile(problem: Problem) -> tuple[int, int]:
    if problem.features is not None or problem.a.shape[-2] > 1:
        return TILE_ROWS, TILE_COLUMNS
    return 1, TILE_COLUMNS if problem.b.shape[-2] > 1 else 1


def _threads(a: Tensor, b: Tensor, pa: Tensor) -> int:
    projecting = 0 if pa is a else (a.numel() + b.numel()) * pa.shape[-1]
    return threads_for((pa.numel() * (b.shape[-2] + 4) + projecting) // 16)
