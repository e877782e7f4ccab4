"""The project-once pipeline and its derivative, on a backend's primitives.

forward    project -> operands -> one sum over features for each statistic -> finish
backward   finish_backward -> pull each statistic's gradient onto its operands -> chain -> unproject
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from tversky_kernels.backends.primitives import Primitives, Pulled, Side, WithScalars
from tversky_kernels.backends.ranking import Ranking
from tversky_kernels.core.plan import Statistic
from tversky_kernels.core.values import Gradients, Needs, Problem, Saved, Scored, accumulator, scalar_dtype


class Backend(Primitives):
    """A backend that overrides `forward` or `backward` is asked twice: with the bank, and then on the projections."""

    def forward(self, problem: Problem, dtype: torch.dtype, keep: bool) -> Scored:
        """Score a against b, in `dtype`. Without `keep`, nothing need be saved."""
        if problem.features is not None:
            pa, pb = self.project(problem.a, problem.features), self.project(problem.b, problem.features)
            out, saved = self.forward(problem.between(pa, pb), dtype, keep)
            return Scored(out, Saved(pa, pb, saved.sums))
        statistics = problem.plan.statistics
        return self.compare(problem, *self.sides(problem, statistics, map(Statistic.mirrored, statistics)), dtype)

    def backward(self, grad: Tensor, problem: Problem, saved: Saved, needs: Needs) -> Gradients:
        if problem.features is not None:
            assert saved.pa is not None and saved.pb is not None
            inner = self.backward(grad, problem.between(saved.pa, saved.pb), saved, needs.of_projections)
            return self._unproject(inner, problem, problem.features, needs)
        plan, da, db = problem.plan, None, None
        on_a = plan.pulls_on_a if needs.da or (needs.dscalars and plan.folded) else {}
        on_b = plan.pulls_on_b if needs.db else {}
        dsums, scalar_rows = self.sums_backward(grad, saved.sums, problem)
        a, b = self.sides(problem, map(Statistic.mirrored, on_b.values()), map(Statistic.mirrored, on_a.values()))
        if on_a:
            da, in_operands = self.chain(self.pull(dsums, on_a, problem.a, b), problem.a, problem, problem.a.dtype)
            scalar_rows = in_operands if plan.folded else scalar_rows
        del b  # its operands are often the largest thing held
        if on_b:
            db, _ = self.chain(self.pull(dsums.mT, on_b, problem.b, a), problem.b, problem, problem.b.dtype)
        dscalars = (
            self.add_up(scalar_rows, scalar_dtype(problem)) if needs.dscalars and scalar_rows is not None else None
        )
        return Gradients(da if needs.da else None, db, None, dscalars)

    def shortlist(self, problem: Problem, k: int) -> Tensor | None:
        """In order, some rows of b that are sure to include the best k for every row of a. None is all of them."""
        return None

    def offer(self, ranking: Ranking, problem: Problem, start: int) -> None:
        """Rank a block of scores, whose first column is target `start`."""
        ranking.offer(self.forward(problem, problem.a.dtype, False).out, start)

    def project(self, x: Tensor, features: Tensor | None) -> Tensor:
        if features is None:
            return x
        return self.matmul(x.flatten(0, -2), features, x.dtype).view(*x.shape[:-1], -1)

    def _unproject(self, inner: Gradients, problem: Problem, features: Tensor, needs: Needs) -> Gradients:
        def side(dp: Any, x: Tensor, needed: bool, dfeatures: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
            if needed or needs.dfeatures:
                dp = dp.flatten(0, -2).to(x.dtype)
            if needs.dfeatures:
                factors = dp.T, x.flatten(0, -2).T
                dfeatures = (
                    self.matmul(*factors, x.dtype) if dfeatures is None else self.matmul_add(dfeatures, *factors)
                )
            return self.matmul(dp, features.T, x.dtype).view(x.shape) if needed else None, dfeatures

        da, by_a = side(inner.da, problem.a, needs.da, None)
        return Gradients(da, *side(inner.db, problem.b, needs.db, by_a), inner.dscalars)

    def compare(self, problem: Problem, a: Side, b: Side, dtype: torch.dtype | None) -> Scored:
        """With no `dtype`, the scores are in the accumulator's and only for the backend's own use."""
        plan = problem.plan
        if plan.folded:
            ((_, own, other),) = plan.statistics
            out = self.matmul(a.operands[own], b.operands[other], dtype, plan.options.scale, problem.bias)
            return Scored(out.to(dtype or accumulator(out.dtype)), Saved())
        sums = self.buffer((len(plan.statistics), *problem.pairs), accumulator(a.p.dtype), a.p.device)
        for out, statistic in zip(sums.unbind(), plan.statistics, strict=True):
            if statistic.per_feature:
                self.feature_sums(out, a.p, b.p, *statistic.own)
            else:
                self.matmul_into(out, a.operands[statistic.own], b.operands[statistic.other])
        return Scored(self.finish(sums, problem, dtype or sums.dtype), Saved(sums=sums))

    def sums_backward(self, grad: Tensor, sums: Tensor | None, problem: Problem) -> WithScalars:
        if sums is None:
            narrow = grad.dtype == self.operand_dtype(problem)
            return WithScalars((grad if narrow else grad.to(self.gradient_dtype(problem))).unsqueeze(0), None)
        return self.finish_backward(grad, sums, problem)

    def pull(
        self, dsums: Tensor, pulls: dict[int, Statistic], own: Tensor, other: Side, so_far: Sequence[Pulled] = ()
    ) -> Iterator[Pulled]:
        """The gradients of one side's operands, added to those `so_far`. `chain` need not hold them all at once."""
        for (plane, statistic), before in zip_longest(pulls.items(), so_far):
            if statistic.per_feature:
                grad = self.feature_sums_backward(dsums[plane], own, other.p, *statistic.own)
                yield Pulled(statistic.own, before.grad.add_(grad) if before else grad)
            elif before:
                total = before.grad.to(accumulator(own.dtype))
                yield Pulled(statistic.own, self.matmul_add(total, dsums[plane], other.operands[statistic.other].mT))
            else:
                yield Pulled(statistic.own, self.matmul(dsums[plane], other.operands[statistic.other].mT))
