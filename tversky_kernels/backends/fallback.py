"""The primitives in plain PyTorch, for any device."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tversky_kernels import formulas as f
from tversky_kernels.backends.base import Backend, Scalars, accumulator
from tversky_kernels.plan import HOLDS_SCALARS, Plan

BROADCAST_ELEMENTS = 1 << 20


def _widen(x: Tensor) -> Tensor:
    return x.to(accumulator(x.dtype))


def _values(scalars: Scalars, like: Tensor) -> list[Tensor]:
    return [scalar.reshape(()).to(accumulator(like.dtype)) for scalar in scalars]


def _six_sums(sums: Tensor, plan: Plan) -> list[Any]:
    return [sums[slot] if slot >= 0 else 0.0 for slot in plan.slots]


def _batched(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x.unsqueeze(0)


def _chunks(a: Tensor, b: Tensor) -> Iterator[tuple[slice, ...]]:
    """Slices of (batch, a's rows, b's rows) whose broadcast over features stays small."""
    room, axes = max(1, BROADCAST_ELEMENTS // a.shape[2]), []
    for size in b.shape[1], a.shape[1], a.shape[0]:
        step = min(size, room)
        axes.append([slice(start, start + step) for start in range(0, size, step)])
        room //= step
    return product(*reversed(axes))


class TorchBackend(Backend):
    def matmul(
        self, x: Tensor, y: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0, bias: Tensor | None = None
    ) -> Tensor:
        out = x @ y.mT
        if scale != 1:
            out.mul_(scale)
        if bias is not None:
            out.add_(bias)
        return out.to(dtype or out.dtype)

    def operands(self, p: Tensor, kinds: tuple[int, ...], scalars: Scalars, plan: Plan) -> Tensor:
        p = _widen(p)
        parts = [f.operand(p, kind, *_values(scalars, p)).to(p.dtype) for kind in kinds]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def chain(
        self, pulled: Tensor, p: Tensor, kind: int, dp: Tensor | None, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        p, pulled = _widen(p), pulled.mul_(plan.scale)
        step = f.step_slope(p, f.step_sharpness(p.square().mean(-1, keepdim=True))) if plan.straight_through else 0.0
        term = f.operand_backward(pulled, p, step, kind, *_values(scalars, p))
        dp = (term if dp is None else term.add_(dp)).to(dtype)
        if kind not in HOLDS_SCALARS:
            return dp, None
        return dp, torch.stack([terms.sum() for terms in f.operand_scalars_backward(pulled, p, kind)])

    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        out, a, b = _batched(out), _batched(_widen(pa).relu()), _batched(_widen(pb).relu())
        for z, i, j in _chunks(a, b):
            out[z, i, j] = f.feature_term(a[z, i, None], b[z, None, j], kind).sum(-1)

    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        grad, a, b = _batched(grad), _batched(_widen(own)), _batched(_widen(other))
        out = torch.zeros_like(a)
        for z, i, j in _chunks(a, b):
            out[z, i] += f.feature_term_backward(grad[z, i, j, None], a[z, i, None], b[z, None, j], kind).sum(-2)
        return out.view(own.shape)

    def finish(self, sums: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype) -> Tensor:
        measured = f.measure(_six_sums(sums, plan), plan.intersection, plan.difference)
        if plan.model == f.MEASURES:
            return torch.stack(measured).to(dtype)
        theta, alpha, beta = _values(scalars, sums)
        out = f.score(measured, plan.model, theta, alpha, beta, plan.smoothing).mul_(plan.scale)
        return (out if bias is None else out.add_(bias)).to(dtype)

    def finish_backward(
        self, grad: Tensor, sums: Tensor, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        six, of_measures, dscalars = _six_sums(sums, plan), grad.to(sums.dtype), None
        if plan.model != f.MEASURES:
            measured = f.measure(six, plan.intersection, plan.difference)
            theta, alpha, beta = _values(scalars, sums)
            of_measures, terms = f.score_backward(of_measures, measured, plan.model, theta, alpha, beta, plan.smoothing)
            dscalars = torch.stack([term.sum() for term in terms]) * plan.scale
        of_sums = f.measure_backward(of_measures, six, plan.intersection, plan.difference)
        return torch.stack([of_sums[place] for place, slot in enumerate(plan.slots) if slot >= 0]), dscalars


def load(device: torch.device) -> Backend:
    return TorchBackend()
