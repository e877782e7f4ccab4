"""One sweep over the logits of projections a [N, K] and b [M, K], a block of rows against all classes at a time.

A row's softmax is then known at once, so the sweep that makes its sums can make its gradients too.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.backends.pipeline import Backend
from tversky_kernels.backends.primitives import Pulled
from tversky_kernels.core.blocks import rows_of_logits
from tversky_kernels.core.plan import Statistic
from tversky_kernels.core.softmax import Labels, RowSums, RowWeights
from tversky_kernels.core.values import Gradients, Needs, Problem, accumulator, new_gradients, zeros_beside
from tversky_kernels.ops.registry import kernel_op


class Swept(NamedTuple):
    sums: Tensor  # `RowSums`, stacked
    gradients: Gradients  # in the accumulator's dtype
    dbias: Tensor | None


def _nothing(
    problem: Problem, labels: Labels, weights: Tensor | None, needs: Needs, needs_bias: bool, backend: str
) -> Swept:
    wide, new = accumulator(problem.a.dtype), zeros_beside(problem.a)
    gradients = new_gradients(problem, needs, wide, new, wide)
    dbias = new(problem.b.shape[:1], wide) if needs_bias else None
    return Swept(new((len(RowSums._fields), problem.a.shape[0]), wide), gradients, dbias)


@kernel_op(_nothing)
def sweep(
    problem: Problem, labels: Labels, weights: Tensor | None, needs: Needs, needs_bias: bool, backend: str
) -> Swept:
    """`weights` are `RowWeights`, stacked. Gradients need them, and a row with no weight may get no sums."""
    if 0 in problem.pairs:
        empty = _nothing(problem, labels, weights, needs, needs_bias, backend)
        if len(problem.b) == 0:
            sums = RowSums(*empty.sums)
            sums.peak.fill_(-torch.inf), sums.log_total.fill_(-torch.inf)
        return empty
    # A GPU would have to be waited for, to learn which rows count.
    if weights is not None and weights.is_cpu and len(rows := weights.any(0).nonzero().flatten()) < len(problem.a):
        block, own_labels = problem.between(problem.a[rows], problem.b), Labels(labels.target[rows], labels.spread)
        part, gradients, dbias = sweep(block, own_labels, weights[:, rows], needs, needs_bias, backend)
        da = None if gradients.da is None else part.new_zeros(problem.a.shape).index_copy_(0, rows, gradients.da)
        return Swept(part.new_zeros(weights.shape).index_copy_(1, rows, part), gradients._replace(da=da), dbias)
    return backends.run(
        backend, problem.a.device, partial(_sweep, problem.contiguous(), labels, weights, needs, needs_bias)
    )


def _sweep(
    problem: Problem, labels: Labels, weights: Tensor | None, needs: Needs, needs_bias: bool, chosen: Backend
) -> Swept:
    plan, small = problem.plan, needs._replace(db=False)
    stacked, (da, _, _, dscalars), dbias = _nothing(problem, labels, weights, small, needs_bias, "")
    on_a = plan.pulls_on_a if needs.da or (needs.dscalars and plan.folded) else {}
    on_b = plan.pulls_on_b if needs.db else {}
    _, classes = chosen.sides(problem, (), map(Statistic.mirrored, (*plan.statistics, *on_a.values())))
    n, (m, k), pulled_on_b = len(problem.a), problem.b.shape, list[Pulled]()
    for i in rows_of_logits(n, m, k, len(plan.statistics), chosen.block_scores):
        block = problem.between(problem.a[i], problem.b)
        rows, _ = chosen.sides(block, (*plan.statistics, *map(Statistic.mirrored, on_b.values())), ())
        logits, saved = chosen.compare(block, rows, classes, None)
        own_weights = None if weights is None else RowWeights(*weights[:, i])
        grad = chosen.softmax(
            RowSums(*stacked[:, i]), logits, Labels(labels.target[i], labels.spread), own_weights, block
        )
        if dbias is not None:
            dbias += grad.sum(0, dtype=dbias.dtype)
        if any(needs):
            dsums, scalar_rows = chosen.sums_backward(grad, saved.sums, block)
            if on_a:
                by_rows, in_operands = chosen.chain(
                    chosen.pull(dsums, on_a, block.a, classes), block.a, block, stacked.dtype
                )
                scalar_rows = in_operands if plan.folded else scalar_rows
                if da is not None:
                    da[i] = by_rows
            pulled_on_b = list(chosen.pull(dsums.mT, on_b, block.b, rows, pulled_on_b))
            if dscalars is not None and scalar_rows is not None:
                dscalars += scalar_rows.sum(0)
            del dsums
        del logits, saved, grad  # before the next block is made
    del classes
    db = chosen.chain(pulled_on_b, problem.b, problem, stacked.dtype).grad.contiguous() if on_b else None
    return Swept(stacked, Gradients(da, db, None, dscalars), dbias)
