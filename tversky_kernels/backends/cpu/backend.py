"""Launching the CPU kernels, and the rule that picks the single pass."""

from functools import cache

import torch
from torch import Tensor

from tversky_kernels import formulas as f
from tversky_kernels.backends.base import Backend, Forward, Gradients, Needs, Scalars, accumulator, pairs_shape
from tversky_kernels.backends.cpu import elementwise, products, single_pass
from tversky_kernels.backends.cpu.products import empty
from tversky_kernels.backends.cpu.ranking import HeapRanking
from tversky_kernels.backends.cpu.reductions import TILE_COLUMNS, TILE_ROWS, make_pair_sums, make_pull
from tversky_kernels.backends.cpu.settings import PROJECTION, UNUSED, make_settings
from tversky_kernels.backends.cpu.team import Kernel, threads_for
from tversky_kernels.plan import A_SHARED, HOLDS_SCALARS, MINIMA, SOFT_MINIMA, Plan

SMALL_PROJECTION = 1 << 24  # multiply-adds
SMALL_COMPARISON = 1 << 21
THIN = 32  # rows
LONG = 128  # features

_operands, _chain = Kernel(elementwise.operands), Kernel(elementwise.chain)
_finish, _finish_backward = Kernel(elementwise.finish), Kernel(elementwise.finish_backward)


@cache
def _feature_kernels(kind: int) -> tuple[Kernel, Kernel]:
    return Kernel(make_pair_sums(kind, TILE_ROWS, TILE_COLUMNS)), Kernel(make_pull(kind, TILE_ROWS))


def _batch(x: Tensor) -> int:
    return x.shape[0] if x.dim() == 3 else 1


def _compares_directly(n: int, m: int, k: int, narrow: bool) -> bool:
    """A library product needs its operands written out, which only pays when each is used many times.

    The single pass ends each pair with a sum across lanes, so it wants a long K, and it computes in float32, where
    the library is twice as fast on `narrow` operands.
    """
    if k < LONG:
        return n * m * k <= SMALL_COMPARISON or min(n, m) <= THIN // 4
    return n * m * k <= SMALL_COMPARISON * (2 if narrow else 16) or min(n, m) <= THIN


def _sums_of(plan: Plan) -> tuple[bool, bool]:
    return MINIMA in plan.statistics, SOFT_MINIMA in plan.statistics


def _tile(a: Tensor, b: Tensor, features: Tensor | None) -> tuple[int, int]:
    if features is not None or a.shape[-2] > 1:
        return TILE_ROWS, TILE_COLUMNS
    return 1, TILE_COLUMNS if b.shape[-2] > 1 else 1


def _threads(a: Tensor, b: Tensor, pa: Tensor) -> int:
    projecting = 0 if pa is a else (a.numel() + b.numel()) * pa.shape[-1]
    return threads_for((pa.numel() * (b.shape[-2] + 4) + projecting) // 16)


def _scalar_rows(threads: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros((threads, 3) if threads > 1 else 3, dtype=accumulator(dtype), device="cpu")


def _total(rows: Tensor | None) -> Tensor | None:
    return rows if rows is None or rows.dim() == 1 else rows.sum(0)


class CpuBackend(Backend):
    block_scores = 1 << 20  # a block of scores stays in cache

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        features: Tensor | None,
        scalars: Scalars,
        bias: Tensor | None,
        plan: Plan,
        keep: bool,
    ) -> Forward:
        if features is not None and self._is_small(a, b, features, plan):
            return self._single_pass(a, b, features, scalars, bias, plan, a.dtype)
        return super().forward(a, b, features, scalars, bias, plan, keep)

    def backward(
        self, grad: Forward, a: Tensor, b: Tensor, features: Tensor | None, scalars: Scalars, plan: Plan, needs: Needs
    ) -> Gradients:
        if features is not None and self._is_small(a, b, features, plan):
            return self._single_pass_backward(grad, a, b, features, scalars, plan, needs)
        return super().backward(grad, a, b, features, scalars, plan, needs)

    def compare(
        self, pa: Tensor, pb: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        if self._is_direct(pa, pb, pa.shape[-1], plan):
            result = self._single_pass(pa, pb, None, scalars, bias, plan, dtype)
            return result.out, result.sums
        return super().compare(pa, pb, scalars, bias, plan, dtype)

    def compare_backward(
        self, grad: Forward, scalars: Scalars, plan: Plan, needs: Needs, dtype: torch.dtype
    ) -> Gradients:
        if self._is_direct(grad.pa, grad.pb, grad.pa.shape[-1], plan):
            return self._single_pass_backward(grad, grad.pa, grad.pb, None, scalars, plan, needs)
        return super().compare_backward(grad, scalars, plan, needs, dtype)

    def _is_direct(self, a: Tensor, b: Tensor, k: int, plan: Plan) -> bool:
        return _compares_directly(a.shape[-2], b.shape[-2], k, self.operand_dtype(a.dtype, plan).itemsize == 2)

    def _is_small(self, a: Tensor, b: Tensor, features: Tensor, plan: Plan) -> bool:
        k = features.shape[0]
        return (a.numel() + b.numel()) * k <= SMALL_PROJECTION and self._is_direct(a, b, k, plan)

    def _single_pass(
        self,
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
        kernel = single_pass.forward_kernel(*_sums_of(plan), *_tile(a, b, features))
        threads = _threads(a, b, pa)
        kernel(threads, _batch(a), out, sums, pa, pb, a, b, features, bias, make_settings(scalars, plan))
        return Forward(out, pa, pb, None if plan.folded else sums)

    def _single_pass_backward(
        self, grad: Forward, a: Tensor, b: Tensor, features: Tensor | None, scalars: Scalars, plan: Plan, needs: Needs
    ) -> Gradients:
        dout, pa, pb, sums = grad
        wide, threads = accumulator(a.dtype), _threads(a, b, pa)
        dpa = empty(pa.shape, wide) if needs.a or needs.features or (needs.scalars and plan.folded) else None
        dpb = empty(pb.shape, wide) if needs.b or needs.features else None
        da = db = dfeatures = None
        if features is not None:
            da, db = empty(a.shape, wide) if needs.a else None, empty(b.shape, wide) if needs.b else None
            dfeatures = empty(features.shape, wide) if needs.features else None
        dscalars = _scalar_rows(threads, wide) if needs.scalars else None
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
        kernel = single_pass.backward_kernel(*_sums_of(plan), _tile(a, b, features)[0])
        kernel(threads, _batch(a), scratch, *outputs, *inputs)
        if features is None:
            da, db = dpa if needs.a else None, dpb
        return Gradients(da, db, dfeatures, _total(dscalars))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return empty(shape, dtype)

    def ranking(self, k: int) -> HeapRanking:
        return HeapRanking(k)

    def operand_dtype(self, dtype: torch.dtype, plan: Plan) -> torch.dtype:
        # The library rounds a product to its operands' dtype, and U − Σ min(a, b) would magnify that.
        if dtype != torch.bfloat16 or (MINIMA in plan.statistics and A_SHARED in plan.statistics):
            return accumulator(dtype)
        return dtype if products.has_bfloat16() else torch.float32

    def matmul(
        self, x: Tensor, y: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0, bias: Tensor | None = None
    ) -> Tensor:
        if x.dtype != torch.bfloat16 or not products.has_bfloat16():
            x, y = x.to(accumulator(x.dtype)), y.to(accumulator(x.dtype))
        sums = products.product(x, y)
        out = sums if dtype in (None, sums.dtype) else empty(sums.shape, dtype)
        if out is not sums or scale != 1 or bias is not None:
            _finish(threads_for(out.numel()), out, sums, bias, UNUSED._replace(scale=scale))
        return out

    def operands(self, p: Tensor, kinds: tuple[int, ...], scalars: Scalars, plan: Plan) -> Tensor:
        out = empty((*p.shape[:-1], len(kinds) * p.shape[-1]), self.operand_dtype(p.dtype, plan))
        for slot, kind in enumerate(kinds):
            _operands(threads_for(p.numel()), out, p, slot, len(kinds), kind, make_settings(scalars, plan))
        return out

    def chain(
        self, pulled: Tensor, p: Tensor, kind: int, dp: Tensor | None, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        out, threads = pulled if pulled.dtype == dtype else empty(p.shape, dtype), threads_for(p.numel())
        dscalars = _scalar_rows(threads, p.dtype) if kind in HOLDS_SCALARS else None
        _chain(threads, out, dscalars, pulled, p, kind, dp, make_settings(scalars, plan))
        return out, _total(dscalars)

    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        _feature_kernels(kind)[0](threads_for(pa.numel() * pb.shape[-2]), _batch(pa), out, pa, pb, PROJECTION, UNUSED)

    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        out, transposed = empty(own.shape, accumulator(own.dtype)), not grad.is_contiguous()
        threads, stored = threads_for(own.numel() * other.shape[-2]), grad.mT if transposed else grad
        _feature_kernels(kind)[1](threads, _batch(own), out, 0, stored, int(transposed), own, other, kind, UNUSED)
        return out

    def finish(self, sums: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype) -> Tensor:
        out = empty((*plan.output_axes, *sums.shape[1:]), dtype)
        _finish(threads_for(sums.numel()), out, sums, bias, make_settings(scalars, plan))
        return out

    def finish_backward(
        self, grad: Tensor, sums: Tensor, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        out, threads = empty(sums.shape, dtype), threads_for(sums.numel())
        dscalars = None if plan.model == f.MEASURES else _scalar_rows(threads, sums.dtype)
        _finish_backward(threads, out, dscalars, grad, sums, make_settings(scalars, plan))
        return out, _total(dscalars)


def load(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise RuntimeError(f"the 'cpu' backend needs CPU tensors; got tensors on {device}")
    return CpuBackend()
