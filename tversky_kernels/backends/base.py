"""The project-once pipeline and its derivative, on primitives that each backend supplies.

    forward    project -> operands -> one sum over features for each statistic -> finish
    backward   finish_backward -> pull each statistic's gradient onto an operand -> chain -> unproject

Objects are [rows, width] or [batch, rows, width], contiguous and not empty. `pa` and `pb` are their projections.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from tversky_kernels.backends.ranking import Ranking
from tversky_kernels.plan import PER_FEATURE, Plan

Scalars = tuple[Tensor, Tensor, Tensor]


class Forward(NamedTuple):
    """A result, and what its backward pass needs."""

    out: Tensor
    pa: Tensor
    pb: Tensor
    sums: Tensor | None  # [statistics, *pairs]; a folded plan keeps none


class Needs(NamedTuple):
    a: bool
    b: bool
    features: bool
    scalars: bool

    @property
    def of_projections(self) -> "Needs":
        return Needs(self.a or self.features, self.b or self.features, False, self.scalars)


class Gradients(NamedTuple):
    a: Tensor | None
    b: Tensor | None
    features: Tensor | None
    scalars: Tensor | None  # [3]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def batch_of(x: Tensor) -> int:
    return x.shape[0] if x.dim() == 3 else 1


def pairs_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    return (*a.shape[:-1], b.shape[-2])


def add(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    """total + term, in place, where None is nothing."""
    if total is None or term is None:
        return term if total is None else total
    return total.add_(term)


class _Operands(dict[int, Tensor]):
    """One side's operands by kind, each made when first asked for."""

    def __init__(self, backend: "Backend", p: Tensor, scalars: Scalars, plan: Plan) -> None:
        self.make = lambda kind: backend.operands(p, (kind,), scalars, plan)

    def __missing__(self, kind: int) -> Tensor:
        return self.setdefault(kind, self.make(kind))


class Backend(ABC):
    # How many scores the loss and top-k hold at a time.
    block_scores = 1 << 22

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
        """Score a against b, in `dtype`. Without `keep`, only `out` is sure to be filled."""
        pa, pb = self.project(a, features), self.project(b, features)
        out, sums = self.compare(pa, pb, scalars, bias, plan, dtype)
        return Forward(out, pa, pb, sums)

    def backward(
        self, grad: Forward, a: Tensor, b: Tensor, features: Tensor | None, scalars: Scalars, plan: Plan, needs: Needs
    ) -> Gradients:
        """`grad` is forward's result with the output's gradient in place of the output."""
        dpa, dpb, _, dscalars = self.compare_backward(grad, scalars, plan, needs.of_projections, a.dtype)
        da, by_a = self.project_backward(dpa, a, features, needs.a, needs.features)
        db, by_b = self.project_backward(dpb, b, features, needs.b, needs.features)
        return Gradients(da, db, add(by_a, by_b), dscalars)

    def project(self, x: Tensor, features: Tensor | None) -> Tensor:
        if features is None:
            return x
        return self.matmul(x.flatten(0, -2), features, x.dtype).view(*x.shape[:-1], -1)

    def project_backward(
        self, dp: Tensor | None, x: Tensor, features: Tensor | None, needs_x: bool, needs_features: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        if dp is None or features is None:
            return dp, None
        dp = dp.flatten(0, -2).to(x.dtype)
        dx = self.matmul(dp, features.T, x.dtype).view(x.shape) if needs_x else None
        return dx, self.matmul(dp.T, x.flatten(0, -2).T, accumulator(x.dtype)) if needs_features else None

    def compare(
        self, pa: Tensor, pb: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """The output in `dtype`, and the sums behind it, from projections."""
        if plan.folded:
            left, right = zip(*plan.statistics[0], strict=True)
            x, y = self.operands(pa, left, scalars, plan), self.operands(pb, right, scalars, plan)
            return self.matmul(x, y, dtype, plan.scale, bias), None
        sums = self.empty((len(plan.statistics), *pairs_shape(pa, pb)), accumulator(pa.dtype), pa.device)
        of_a, of_b = (_Operands(self, p, scalars, plan) for p in (pa, pb))
        for out, ((left_kind, right_kind),) in zip(sums.unbind(), plan.statistics, strict=True):
            if left_kind in PER_FEATURE:
                self.feature_sums(out, pa, pb, left_kind)
            else:
                self.matmul_into(out, of_a[left_kind], of_b[right_kind])
        return self.finish(sums, scalars, bias, plan, dtype), sums

    def compare_backward(
        self, grad: Forward, scalars: Scalars, plan: Plan, needs: Needs, dtype: torch.dtype
    ) -> Gradients:
        """The gradients of the projections, in `dtype` or wider, and of the scalars."""
        narrow = self.operand_dtype(grad.pa.dtype, plan)
        if grad.sums is None:
            dsums, dscalars = self.as_operand(grad.out, narrow).unsqueeze(0), None
        else:
            dsums, dscalars = self.finish_backward(grad.out, grad.sums, scalars, plan, narrow)
        dpa = dpb = None
        if needs.a or (needs.scalars and plan.folded):
            dpa, in_operands = self._side_backward(dsums, grad.pa, grad.pb, 0, scalars, plan, dtype)
            dscalars = add(dscalars, in_operands)
        if needs.b:
            dpb, _ = self._side_backward(dsums.mT, grad.pb, grad.pa, 1, scalars, plan, dtype)
        return Gradients(dpa if needs.a else None, dpb, None, dscalars if needs.scalars else None)

    def _side_backward(
        self, dsums: Tensor, own: Tensor, other: Tensor, side: int, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor | None, Tensor | None]:
        terms = [
            (slot, term[side], term[1 - side])
            for slot, statistic in enumerate(plan.statistics)
            for term in statistic
            if plan.passes_gradient(term[side])
        ]
        dp = dscalars = None
        for number, (slot, kind, other_kind) in enumerate(terms, 1):
            pulled = self.pull(dsums[slot], own, other, other_kind, scalars, plan)
            held_in = dtype if number == len(terms) else accumulator(dtype)
            dp, by_term = self.chain(pulled, own, kind, dp, scalars, plan, held_in)
            dscalars = add(dscalars, by_term)
        return dp, dscalars

    def pull(self, grad: Tensor, own: Tensor, other: Tensor, kind: int, scalars: Scalars, plan: Plan) -> Tensor:
        """The gradient of one side's operand, where the other side's is of this `kind`."""
        if kind in PER_FEATURE:
            return self.feature_sums_backward(grad, own, other, kind)
        return self.matmul(grad, self.operands(other, (kind,), scalars, plan).mT)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def operand_dtype(self, dtype: torch.dtype, plan: Plan) -> torch.dtype:
        """The dtype in which the products over features run."""
        return accumulator(dtype)

    def as_operand(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        return grad.to(dtype)

    def ranking(self, k: int) -> Ranking:
        return Ranking(k)

    def matmul_into(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        out.copy_(self.matmul(x, y))

    @abstractmethod
    def matmul(
        self, x: Tensor, y: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0, bias: Tensor | None = None
    ) -> Tensor:
        """scale·x·yᵀ + bias, contiguous, for x and y of any strides. With no `dtype`, the backend picks one."""

    @abstractmethod
    def operands(self, p: Tensor, kinds: tuple[int, ...], scalars: Scalars, plan: Plan) -> Tensor:
        """`formulas.operand` of each kind, side by side: [..., rows, kinds·K]."""

    @abstractmethod
    def chain(
        self, pulled: Tensor, p: Tensor, kind: int, dp: Tensor | None, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """dp plus the scaled `formulas.operand_backward`, and the scalars' gradients if the operand holds them.

        It may overwrite `pulled` and `dp`.
        """

    @abstractmethod
    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        """out[i, j] = Σ_k `formulas.feature_term`."""

    @abstractmethod
    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        """out[i, k] = Σ_j `formulas.feature_term_backward`. `grad` is contiguous or the transpose of that."""

    @abstractmethod
    def finish(self, sums: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype) -> Tensor:
        """scale·score + bias, or the three measures."""

    @abstractmethod
    def finish_backward(
        self, grad: Tensor, sums: Tensor, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """The sums' gradients, in `dtype` or wider and not yet scaled, and the scalars' gradients."""
