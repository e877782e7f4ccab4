"""When to take the single pass, and launching it."""

import torch
from torch import Tensor

from tversky_kernels.backends.base import Forward, Gradients, Needs, Scalars, accumulator, batch_of, pairs_shape
from tversky_kernels.backends.cpu.buffers import empty, scalar_rows, total_of
from tversky_kernels.backends.cpu.reductions import TILE_COLUMNS, TILE_ROWS
from tversky_kernels.backends.cpu.settings import make_settings
from tversky_kernels.backends.cpu.single_pass import backward_kernel, forward_kernel
from tversky_kernels.backends.cpu.team import threads_for
from tversky_kernels.plan import MINIMA, SOFT_MINIMA, Plan

SMALL_PROJECTION = 1 << 26  # multiply-adds
SMALL_COMPARISON = 1 << 21
THIN = 32  # rows
MANY_FEATURES, FEW_FEATURES = 128, 32


def pays(a: Tensor, b: Tensor, features: Tensor | None, narrow: bool) -> bool:
    """A library product needs its operands written out, which only pays when each is used many times.

    The single pass ends each pair with a sum across lanes, so it wants many features. It computes in float32, where
    the library is twice as fast on `narrow` operands.
    """
    n, m, k = a.shape[-2], b.shape[-2], a.shape[-1] if features is None else features.shape[0]
    if features is not None and (a.numel() + b.numel()) * k > SMALL_PROJECTION:
        return False
    if k < MANY_FEATURES:
        return n * m * k <= SMALL_COMPARISON or min(n, m) <= THIN // 4
    return n * m * k <= SMALL_COMPARISON * (2 if narrow else 16) or min(n, m) <= THIN


def forward(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    scalars: Scalars,
    bias: Tensor | None,
    plan: Plan,
    dtype: torch.dtype,
) -> Forward:
    pa, pb, pairs = a, b, pairs_shape(a, b)
    if features is not None:
        k = features.shape[0]
        pa, pb = empty((*pairs[:-1], k), a.dtype), empty((*pairs[:-2], pairs[-1], k), a.dtype)
    out = empty((*plan.output_axes, *pairs), dtype)
    wide = accumulator(a.dtype)
    sums = out if plan.folded and dtype == wide else empty((len(plan.statistics), *pairs), wide)
    kernel = forward_kernel(*_sums_of(plan), *_tile(a, b, features))
    threads = _threads(a, b, pa)
    kernel(threads, batch_of(a), out, sums, pa, pb, a, b, features, bias, make_settings(scalars, plan))
    return Forward(out, pa, pb, None if plan.folded else sums)


def backward(
    grad: Forward, a: Tensor, b: Tensor, features: Tensor | None, scalars: Scalars, plan: Plan, needs: Needs
) -> Gradients:
    dout, pa, pb, sums = grad
    wide, threads = accumulator(a.dtype), _threads(a, b, pa)
    dpa = empty(pa.shape, wide) if needs.a or needs.features or (needs.scalars and plan.folded) else None
    dpb = empty(pb.shape, wide) if needs.b or needs.features else None
    da = db = dfeatures = None
    if features is not None:
        da, db = empty(a.shape, wide) if needs.a else None, empty(b.shape, wide) if needs.b else None
        dfeatures = empty(features.shape, wide) if needs.features else None
    dscalars = scalar_rows(threads, wide) if needs.scalars else None
    scratch = empty((max(pa.numel(), pb.numel()) + (0 if sums is None else sums.numel()),), wide)
    outputs = dpa, dpb, da, db, dfeatures, dscalars
    inputs = (
        dout if dout.dtype == wide else dout.to(wide),
        sums,
        pa,
        pb,
        a,
        b,
        features,
        make_settings(scalars, plan),
    )
    vectors = TILE_COLUMNS if pa.shape[-1] > FEW_FEATURES else 2
    kernel = backward_kernel(*_sums_of(plan), _tile(a, b, features)[0], vectors)
    kernel(threads, batch_of(a), scratch, *outputs, *inputs)
    if features is None:
        da, db = dpa if needs.a else None, dpb
    return Gradients(da, db, dfeatures, total_of(dscalars))


def _sums_of(plan: Plan) -> tuple[bool, bool]:
    return MINIMA in plan.statistics, SOFT_MINIMA in plan.statistics


def _tile(a: Tensor, b: Tensor, features: Tensor | None) -> tuple[int, int]:
    if features is not None or a.shape[-2] > 1:
        return TILE_ROWS, TILE_COLUMNS
    return 1, TILE_COLUMNS if b.shape[-2] > 1 else 1


def _threads(a: Tensor, b: Tensor, pa: Tensor) -> int:
    projecting = 0 if pa is a else (a.numel() + b.numel()) * pa.shape[-1]
    return threads_for((pa.numel() * (b.shape[-2] + 4) + projecting) // 16)
