"""The CPU kernels as the pipeline's primitives, with the single pass in front of them."""

from functools import cache

import torch
from torch import Tensor

from tversky_kernels import formulas as f
from tversky_kernels.backends.base import Backend, Forward, Gradients, Needs, Scalars, accumulator, batch_of
from tversky_kernels.backends.cpu import direct, elementwise, products
from tversky_kernels.backends.cpu.buffers import empty, scalar_rows, total_of
from tversky_kernels.backends.cpu.ranking import HeapRanking
from tversky_kernels.backends.cpu.reductions import TILE_COLUMNS, TILE_ROWS, make_pair_sums, make_pull
from tversky_kernels.backends.cpu.settings import PROJECTION, UNUSED, make_settings
from tversky_kernels.backends.cpu.team import Kernel, threads_for
from tversky_kernels.plan import A_SHARED, HOLDS_SCALARS, MINIMA, Plan

_operands, _chain = Kernel(elementwise.operands), Kernel(elementwise.chain)
_finish, _finish_backward = Kernel(elementwise.finish), Kernel(elementwise.finish_backward)


@cache
def _feature_kernels(kind: int) -> tuple[Kernel, Kernel]:
    return Kernel(make_pair_sums(kind, TILE_ROWS, TILE_COLUMNS)), Kernel(make_pull(kind, TILE_ROWS, TILE_COLUMNS))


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
        dtype: torch.dtype,
        keep: bool,
    ) -> Forward:
        if features is not None and self._is_direct(a, b, features, plan):
            return direct.forward(a, b, features, scalars, bias, plan, dtype)
        return super().forward(a, b, features, scalars, bias, plan, dtype, keep)

    def backward(
        self, grad: Forward, a: Tensor, b: Tensor, features: Tensor | None, scalars: Scalars, plan: Plan, needs: Needs
    ) -> Gradients:
        if features is not None and self._is_direct(a, b, features, plan):
            return direct.backward(grad, a, b, features, scalars, plan, needs)
        return super().backward(grad, a, b, features, scalars, plan, needs)

    def compare(
        self, pa: Tensor, pb: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        if self._is_direct(pa, pb, None, plan):
            result = direct.forward(pa, pb, None, scalars, bias, plan, dtype)
            return result.out, result.sums
        return super().compare(pa, pb, scalars, bias, plan, dtype)

    def compare_backward(
        self, grad: Forward, scalars: Scalars, plan: Plan, needs: Needs, dtype: torch.dtype
    ) -> Gradients:
        if self._is_direct(grad.pa, grad.pb, None, plan):
            return direct.backward(grad, grad.pa, grad.pb, None, scalars, plan, needs)
        return super().compare_backward(grad, scalars, plan, needs, dtype)

    def _is_direct(self, a: Tensor, b: Tensor, features: Tensor | None, plan: Plan) -> bool:
        return direct.pays(a, b, features, self.operand_dtype(a.dtype, plan).itemsize == 2)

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
        dscalars = scalar_rows(threads, p.dtype) if kind in HOLDS_SCALARS else None
        _chain(threads, out, dscalars, pulled, p, kind, dp, make_settings(scalars, plan))
        return out, total_of(dscalars)

    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        _feature_kernels(kind)[0](threads_for(pa.numel() * pb.shape[-2]), batch_of(pa), out, pa, pb, PROJECTION, UNUSED)

    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        out, transposed = empty(own.shape, accumulator(own.dtype)), not grad.is_contiguous()
        threads, stored = threads_for(own.numel() * other.shape[-2]), grad.mT if transposed else grad
        _feature_kernels(kind)[1](threads, batch_of(own), out, 0, stored, int(transposed), own, other, kind, UNUSED)
        return out

    def finish(self, sums: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype) -> Tensor:
        out = empty((*plan.output_axes, *sums.shape[1:]), dtype)
        _finish(threads_for(sums.numel()), out, sums, bias, make_settings(scalars, plan))
        return out

    def finish_backward(
        self, grad: Tensor, sums: Tensor, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        out, threads = empty(sums.shape, dtype), threads_for(sums.numel())
        dscalars = None if plan.model == f.MEASURES else scalar_rows(threads, sums.dtype)
        _finish_backward(threads, out, dscalars, grad, sums, make_settings(scalars, plan))
        return out, total_of(dscalars)


def load(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise RuntimeError(f"the 'cpu' backend needs CPU tensors; got tensors on {device}")
    return CpuBackend()
