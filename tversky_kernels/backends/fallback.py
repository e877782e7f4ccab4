"""The primitives in plain PyTorch, for any device."""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from torch import Tensor

from tversky_kernels.backends.blas import has_wide_results, product_into
from tversky_kernels.backends.pipeline import Backend
from tversky_kernels.backends.primitives import Pulled, WithScalars
from tversky_kernels.core import formulas as f
from tversky_kernels.core.plain import finish, numbers_of, six_sums
from tversky_kernels.core.plan import FOLDED_SCORE, Kinds
from tversky_kernels.core.values import Problem, accumulator

BROADCAST_ELEMENTS = 1 << 20  # they stay in a CPU's cache
ALIGNMENT = 16  # elements


def _widen(x: Tensor) -> Tensor:
    return x.to(accumulator(x.dtype))


def _batched(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x.unsqueeze(0)


def _chunks(a: Tensor, b: Tensor) -> Iterator[tuple[slice, ...]]:
    """Slices of (batch, a's rows, b's rows) whose broadcast over features stays small."""
    held = 0 if a.is_cpu else a.numel() + b.numel() + a.shape[:2].numel() * b.shape[1]  # launches cost more there
    room, axes = max(1, max(BROADCAST_ELEMENTS, 2 * held) // a.shape[2]), []
    for size in b.shape[1], a.shape[1], a.shape[0]:
        step = min(size, room)
        axes.append([slice(start, start + step) for start in range(0, size, step)])
        room //= step
    return product(*reversed(axes))


def _row(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack([term.sum() for term in terms])[None]


class TorchBackend(Backend):
    def buffer(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """cuBLAS's fastest kernels need rows that start on aligned addresses."""
        *leading, columns = shape
        if columns == 1 or columns % ALIGNMENT == 0:
            return self.empty(shape, dtype, device)
        return self.empty((*leading, columns + -columns % ALIGNMENT), dtype, device)[..., :columns]

    def operand_dtype(self, problem: Problem) -> torch.dtype:
        a = problem.a
        return a.dtype if has_wide_results(a.dtype, a.device) else accumulator(a.dtype)

    def project(self, x: Tensor, features: Tensor | None) -> Tensor:
        if features is None:
            return x
        out = self.buffer((*x.shape[:-1], len(features)), x.dtype, x.device)
        product_into(out.flatten(0, -2), x.flatten(0, -2), features)
        return out

    def matmul(
        self, x: Tensor, y: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0, bias: Tensor | None = None
    ) -> Tensor:
        new = self.empty if dtype else self.buffer
        out = new((*x.shape[:-1], y.shape[-2]), dtype or accumulator(x.dtype), x.device)
        return product_into(out if bias is None else out.copy_(bias), x, y, scale, add=bias is not None)

    def matmul_into(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        product_into(out, x, y)

    def matmul_add(self, total: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return product_into(total, x, y, add=True)

    def operands(self, p: Tensor, kinds: Kinds, problem: Problem) -> Tensor:
        out = self.buffer((*p.shape[:-1], len(kinds) * p.shape[-1]), self.operand_dtype(problem), p.device)
        p, numbers = _widen(p), numbers_of(problem)
        for part, kind in zip(out.chunk(len(kinds), -1), kinds, strict=True):
            part.copy_(f.operand(p, kind, numbers))
        return out

    def chain(self, pulled: Iterable[Pulled], p: Tensor, problem: Problem, dtype: torch.dtype) -> WithScalars:
        p, numbers, through = _widen(p), numbers_of(problem), problem.plan.options.straight_through
        step = f.step_slope(p, f.step_sharpness(p.square().mean(-1, keepdim=True))) if through else 0.0
        dp, rows = torch.zeros_like(p), []
        for kinds, grads in pulled:
            for kind, grad in zip(kinds, _widen(grads).mul_(numbers.scale).chunk(len(kinds), -1), strict=True):
                dp += f.operand_backward(grad, p, step, kind, numbers)
                if kind in FOLDED_SCORE.own:
                    rows.append(_row(f.operand_scalars_backward(grad, p, kind)))
        return WithScalars(dp.to(dtype), torch.cat(rows) if rows else None)

    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        out, a, b = _batched(out), _batched(_widen(pa).relu()), _batched(_widen(pb).relu())
        for z, i, j in _chunks(a, b):
            out[z, i, j] = f.feature_term(a[z, i, None], b[z, None, j], kind).sum(-1)

    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        grad, a, b = _batched(_widen(grad)), _batched(_widen(own)), _batched(_widen(other))
        out = a.new_zeros(a.shape)
        for z, i, j in _chunks(a, b):
            out[z, i] += f.feature_term_backward(grad[z, i, j, None], a[z, i, None], b[z, None, j], kind).sum(-2)
        return out.view(own.shape)

    def finish(self, sums: Tensor, problem: Problem, dtype: torch.dtype) -> Tensor:
        return finish(sums, problem).to(dtype)

    def finish_backward(self, grad: Tensor, sums: Tensor, problem: Problem) -> WithScalars:
        plan, numbers = problem.plan, numbers_of(problem)
        six, of_measures, rows = six_sums(sums, plan), grad.to(sums.dtype), None
        if plan.model != f.MEASURES:
            measured = f.measure(six, plan.intersection, plan.difference)
            of_measures, terms = f.score_backward(of_measures, measured, plan.model, numbers)
            rows = _row(terms) * numbers.scale
        of_sums = dict(
            zip(f.SUMS, f.measure_backward(of_measures, six, plan.intersection, plan.difference), strict=True)
        )
        out = self.buffer(sums.shape, self.gradient_dtype(problem), sums.device)
        for plane, statistic in zip(out, plan.statistics, strict=True):
            plane.copy_(of_sums[statistic.name])
        return WithScalars(out, rows)


def load(device: torch.device) -> Backend:
    return TorchBackend()
