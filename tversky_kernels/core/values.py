"""The tensors of a call, what it saves, and its gradients.

Objects are [rows, width], or both have one batch axis in front. `pa` and `pb` are their projections.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tversky_kernels.core.plan import Plan

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Problem(NamedTuple):
    a: Tensor
    b: Tensor
    features: Tensor | None  # without a bank, a and b are projections
    theta: Tensor
    alpha: Tensor
    beta: Tensor
    bias: Tensor | None
    plan: Plan

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.a, self.b, self.features, self.theta, self.alpha, self.beta, self.bias

    @property
    def pairs(self) -> tuple[int, ...]:
        a, b = self.a.shape, self.b.shape  # slicing a `Size` is slow
        return (a[0], b[0]) if len(a) == 2 else (a[0], a[1], b[1])

    def between(self, a: Tensor, b: Tensor, features: Tensor | None = None) -> "Problem":
        return Problem(a, b, features, self.theta, self.alpha, self.beta, self.bias, self.plan)

    def check(self) -> None:
        """A traced graph can hand a private op other shapes than those that were checked."""
        a, b, bank, bias = tuple(self.a.shape), tuple(self.b.shape), self.features, self.bias
        fits = len(a) == len(b) in (2, 3) and a[:-2] == b[:-2] and a[-1] == b[-1]
        if (
            not fits
            or (bank is not None and tuple(bank.shape)[1:] != a[-1:])
            or (bias is not None and bias.shape != b[-2:-1])
        ):
            shapes = {
                name: list(x.shape) for name, x in self._asdict().items() if isinstance(x, Tensor) and x.numel() != 1
            }
            raise ValueError(f"the shapes of a traced call do not fit together: {shapes}")

    def contiguous(self) -> "Problem":
        for x in self.a, self.b, self.features, self.bias:
            if x is not None and not x.is_contiguous():
                return Problem._make([*map(dense, self.tensors), self.plan])
        return self


class Saved(NamedTuple):
    """Every backend saves the same tensors."""

    pa: Tensor | None = None  # only with a bank, as is pb
    pb: Tensor | None = None
    sums: Tensor | None = None  # [statistics, *pairs]; a folded plan has none


class Scored(NamedTuple):
    out: Tensor
    saved: Saved


class Needs(NamedTuple):
    da: bool = False
    db: bool = False
    dfeatures: bool = False
    dscalars: bool = False

    @property
    def of_projections(self) -> "Needs":
        return Needs(self.da or self.dfeatures, self.db or self.dfeatures, False, self.dscalars)


class Gradients(NamedTuple):
    da: Tensor | None
    db: Tensor | None
    dfeatures: Tensor | None
    dscalars: Tensor | None  # θ, α and β


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def new_scores(problem: Problem, dtype: torch.dtype, keep: bool, new: Allocate) -> Scored:
    """The output and, with `keep`, what backward will need."""
    plan, pairs = problem.plan, problem.pairs
    out, pa, pb = new(plan.output_axes + pairs, dtype), None, None
    if keep and problem.features is not None:
        count, narrow = (problem.features.shape[0],), problem.a.dtype
        pa, pb = new(pairs[:-1] + count, narrow), new(pairs[:-2] + pairs[-1:] + count, narrow)
    sums = new((len(plan.statistics), *pairs), accumulator(problem.a.dtype)) if keep and not plan.folded else None
    return Scored(out, Saved(pa, pb, sums))


def new_gradients(
    problem: Problem, needs: Needs, dtype: torch.dtype, new: Allocate, of_scalars: torch.dtype | None = None
) -> Gradients:
    return Gradients(
        new(problem.a.shape, dtype) if needs.da else None,
        new(problem.b.shape, dtype) if needs.db else None,
        new(problem.features.shape, dtype) if needs.dfeatures and problem.features is not None else None,
        new((3,), of_scalars or scalar_dtype(problem)) if needs.dscalars else None,
    )


def empty_beside(x: Tensor) -> Allocate:
    return lambda shape, dtype: x.new_empty(size=shape, dtype=dtype)  # by keyword, which parses faster


def zeros_beside(x: Tensor) -> Allocate:
    return lambda shape, dtype: x.new_zeros(shape, dtype=dtype)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def scalar_dtype(problem: Problem) -> torch.dtype:
    dtype = problem.theta.dtype
    return dtype if dtype == problem.alpha.dtype == problem.beta.dtype else accumulator(problem.a.dtype)


def batch_of(x: Tensor) -> int:
    return x.shape[0] if x.dim() == 3 else 1


def dense(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.contiguous()
