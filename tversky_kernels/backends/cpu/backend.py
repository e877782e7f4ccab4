"""The CPU kernels as the pipeline's primitives, with the single pass in front of them."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from tversky_kernels.backends.binary import Engine
from tversky_kernels.backends.cpu import coarse, elementwise, products, small
from tversky_kernels.backends.cpu.binary import CpuEngine
from tversky_kernels.backends.cpu.buffers import empty, scalar_rows
from tversky_kernels.backends.cpu.panels import make_pair_sums, make_pull
from tversky_kernels.backends.cpu.ranking import HeapRanking
from tversky_kernels.backends.cpu.settings import BY_OWN_KINDS, NONE, UNUSED, Settings, make_settings
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.pipeline import Backend
from tversky_kernels.backends.primitives import Pulled, WithScalars
from tversky_kernels.core import formulas as f
from tversky_kernels.core.plan import A_SHARED, FOLDED_SCORE, MINIMA, Kinds
from tversky_kernels.core.values import Gradients, Needs, Problem, Saved, Scored, accumulator, batch_of

_operands, _chain = Kernel(elementwise.operands), Kernel(elementwise.chain)
_finish, _finish_backward = Kernel(elementwise.finish), Kernel(elementwise.finish_backward)


@cache
def _feature_kernels(kind: int) -> tuple[Kernel, Kernel]:
    return Kernel(make_pair_sums(kind)), Kernel(make_pull(kind))


class CpuBackend(Backend):
    block_scores = 1 << 20  # a block of scores stays in cache

    def forward(self, problem: Problem, dtype: torch.dtype, keep: bool) -> Scored:
        if launch := small.launch_for(problem):
            return small.forward(launch, problem, dtype)
        return super().forward(problem, dtype, keep)

    def backward(self, grad: Tensor, problem: Problem, saved: Saved, needs: Needs) -> Gradients:
        if launch := small.launch_for(problem):
            return small.backward(launch, grad, problem, saved, needs)
        return super().backward(grad, problem, saved, needs)

    def shortlist(self, problem: Problem, k: int) -> Tensor | None:
        return coarse.shortlist(problem, k)

    def binary(self) -> Engine:
        return CpuEngine(self)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return empty(shape, dtype)

    def ranking(self, k: int) -> HeapRanking:
        return HeapRanking(k)

    def operand_dtype(self, problem: Problem) -> torch.dtype:
        dtype, plan = problem.a.dtype, problem.plan
        # The library rounds a product to its operands' dtype, and U − Σ min(a, b) would magnify that.
        if dtype != torch.bfloat16 or (MINIMA in plan.statistics and A_SHARED in plan.statistics):
            return accumulator(dtype)
        return dtype if products.has_bfloat16() else torch.float32

    def matmul(
        self, x: Tensor, y: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0, bias: Tensor | None = None
    ) -> Tensor:
        sums = products.product(x, y)
        out = sums if dtype in (None, sums.dtype) else empty(sums.shape, dtype)
        if out is not sums or scale != 1 or bias is not None:
            _finish(threads_for(out.numel()), out, sums, bias, Settings(scale=scale))
        return out

    def matmul_into(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        if products.suits_panels(x, y):
            products.on_panels(out, x, y)
        else:
            super().matmul_into(out, x, y)

    def matmul_add(self, total: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if products.suits_panels(x, y) and total.is_contiguous():
            return products.on_panels(total, x, y, add=True)
        return super().matmul_add(total, x, y)

    def operands(self, p: Tensor, kinds: Kinds, problem: Problem) -> Tensor:
        out = empty((*p.shape[:-1], len(kinds) * p.shape[-1]), self.operand_dtype(problem))
        _operands(threads_for(p.numel()), out, p, *(*kinds, NONE)[:2], make_settings(problem))
        return out

    def chain(self, pulled: Iterable[Pulled], p: Tensor, problem: Problem, dtype: torch.dtype) -> WithScalars:
        """Two terms to a launch."""
        threads, settings, dp, rows = threads_for(p.numel()), make_settings(problem), None, None
        pulled = iter(pulled)
        following = next(pulled, None)
        while following is not None:
            (kinds, grad), apart, following = following, None, next(pulled, None)
            if following is not None and len(kinds) == len(following.kinds) == 1:
                kinds, apart, following = kinds + following.kinds, following.grad, next(pulled, None)
            held_in = dtype if following is None else accumulator(dtype)
            free = [x for x in (dp, grad) if x is not None and (x.dtype, x.shape) == (held_in, p.shape)]
            out = free[0] if free else empty(p.shape, held_in)
            rows = scalar_rows(threads, p.dtype) if kinds == FOLDED_SCORE.own else None
            _chain(threads, out, rows, grad, apart, p, *(*kinds, NONE)[:2], dp, settings)
            dp = out
        return WithScalars(out, rows)

    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        threads = threads_for(pa.numel() * pb.shape[-2])
        _feature_kernels(kind)[0](threads, batch_of(pa), out, pa, pb, BY_OWN_KINDS[kind,], UNUSED)

    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        out, transposed = empty(own.shape, accumulator(own.dtype)), not grad.is_contiguous()
        threads, stored = threads_for(own.numel() * other.shape[-2]), grad.mT if transposed else grad
        _feature_kernels(kind)[1](threads, batch_of(own), out, 0, stored, int(transposed), own, other, kind, UNUSED)
        return out

    def finish(self, sums: Tensor, problem: Problem, dtype: torch.dtype) -> Tensor:
        out = empty((*problem.plan.output_axes, *problem.pairs), dtype)
        _finish(threads_for(sums.numel()), out, sums, problem.bias, make_settings(problem))
        return out

    def finish_backward(self, grad: Tensor, sums: Tensor, problem: Problem) -> WithScalars:
        out, threads = empty(sums.shape, self.operand_dtype(problem)), threads_for(sums.numel())
        rows = None if problem.plan.model == f.MEASURES else scalar_rows(threads, sums.dtype)
        _finish_backward(threads, out, rows, grad, sums, make_settings(problem))
        return WithScalars(out, rows)


def load(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise RuntimeError(f"the 'cpu' backend needs CPU tensors; got tensors on {device}")
    return CpuBackend()
