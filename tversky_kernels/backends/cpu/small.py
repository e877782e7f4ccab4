"""When to take the single pass, and launching it."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from tversky_kernels.backends.cpu.buffers import empty
from tversky_kernels.backends.cpu.dots import TILE_COLUMNS, TILE_ROWS
from tversky_kernels.backends.cpu.products import has_bfloat16
from tversky_kernels.backends.cpu.settings import make_settings
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.tiles import HAS_AVX2, HAS_FAST_PAIRS
from tversky_kernels.backends.cpu.single_pass import SCALAR_ROOM, backward_kernel, forward_kernel
from tversky_kernels.core.plan import MINIMA, SOFT_MINIMA, Plan
from tversky_kernels.core.values import (
    Gradients,
    Needs,
    Problem,
    Saved,
    Scored,
    accumulator,
    new_gradients,
    new_scores,
)

# The most multiply-adds in the projections, and in one sum over features. The single pass computes in float32, so a
# library that multiplies bfloat16 overtakes it sooner, and one with better vectors than ours almost at once.
MOST_WORK, MOST_NARROW_WORK, MOST_UNTUNED_WORK = (1 << 27, 1 << 26), (1 << 25, 3 << 22), (1 << 20, 1 << 19)
THIN = 32  # rows
MANY_FEATURES = 64


class Launch(NamedTuple):
    forward: Kernel
    backward: Kernel
    batch: int
    work: int
    scratch: int  # elements, apart from those of each thread


def pays(plan: Plan, dtype: torch.dtype, n: int, m: int, k: int, projecting: int) -> bool:
    narrow = dtype == torch.bfloat16 and has_bfloat16() and not plan.per_feature
    most_projecting, most = MOST_UNTUNED_WORK if not HAS_AVX2 else MOST_NARROW_WORK if narrow else MOST_WORK
    return projecting <= most_projecting and (n * m * k <= most or min(n, m) <= (THIN if HAS_AVX2 else 2))


def _dots_tile(n: int, m: int, k: int, has_bank: bool) -> tuple[int, int] | None:
    """`dots` ends each pair with a sum across lanes, so it wants many features. Panels want many rows on both sides."""
    if min(n, m) > THIN or (k < MANY_FEATURES and max(n, m) > THIN // 4):
        return None
    return (TILE_ROWS, TILE_COLUMNS) if has_bank or n > 1 else (1, TILE_COLUMNS if m > 1 else 1)


@lru_cache(maxsize=4096)
def _launch(plan: Plan, a: torch.Size, b: torch.Size, bank: torch.Size | None, dtype: torch.dtype) -> Launch | None:
    batch, n, m, k = prod(a[:-2]), a[-2], b[-2], a[-1] if bank is None else bank[0]
    projecting = 0 if bank is None else batch * (n + m) * bank.numel()
    if not pays(plan, dtype, n, m, k, projecting):
        return None
    terms, planes = (
        (MINIMA in plan.statistics, SOFT_MINIMA in plan.statistics),
        0 if plan.folded else len(plan.statistics),
    )
    tile = _dots_tile(n, m, k, bank is not None)
    return Launch(
        forward=forward_kernel(*terms, tile, HAS_FAST_PAIRS and dtype == torch.bfloat16 and not tile),
        backward=backward_kernel(*terms),
        batch=batch,
        work=(batch * n * k * (m + 4) + projecting) // 16,
        scratch=batch * (planes * n * m + 3 * max(n, m) * k),
    )


def launch_for(problem: Problem) -> Launch | None:
    a, bank = problem.a, problem.features
    return _launch(problem.plan, a.shape, problem.b.shape, None if bank is None else bank.shape, a.dtype)


def forward(launch: Launch, problem: Problem, dtype: torch.dtype) -> Scored:
    a, b, features = problem.a, problem.b, problem.features
    out, (pa, pb, sums) = scored = new_scores(problem, dtype, True, empty)
    if features is None:
        pa, pb = a, b
    if sums is None:
        sums = out if dtype == accumulator(a.dtype) else empty(out.shape, accumulator(a.dtype))
    tensors = out, sums, pa, pb, a, b, features, problem.bias
    launch.forward(threads_for(launch.work), launch.batch, *tensors, make_settings(problem))
    return scored


def backward(launch: Launch, grad: Tensor, problem: Problem, saved: Saved, needs: Needs) -> Gradients:
    a, b, features, (pa, pb, sums) = problem.a, problem.b, problem.features, saved
    if features is None:
        pa, pb = a, b
    wide, threads = accumulator(a.dtype), threads_for(launch.work)
    gradients = new_gradients(problem, needs, wide, empty, wide)
    scratch = empty((SCALAR_ROOM * threads + launch.scratch,), wide)
    inputs = grad if grad.dtype == wide else grad.to(wide), sums, pa, pb, a, b, features, make_settings(problem)
    launch.backward(threads, launch.batch, scratch, *gradients, *inputs)
    return gradients
