"""Autograd for the sweep over the logits: one sweep for a summed loss, and two where each row has its own gradient."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.core import plain
from tversky_kernels.core.softmax import Labels, RowSums, RowWeights, plain_sums
from tversky_kernels.core.torch_private import is_differentiated, under_transform
from tversky_kernels.core.values import Needs, Problem
from tversky_kernels.ops.autograd import More, Pullback, Rule, needs_of, restore, run_backward, save
from tversky_kernels.ops.flat import flatten, unflatten
from tversky_kernels.ops.logits import sweep
from tversky_kernels.ops.objective import row_losses
from tversky_kernels.ops.projection import project

# The sweep gets weights of this size, whatever the batch and the loss scale, so that float16 holds softmax − target.
LARGEST_WEIGHT = 64


class _Call(NamedTuple):
    backend: str
    labels: Labels
    weights: RowWeights | None = None


class _Kept(NamedTuple):
    """What `_Total` saves."""

    labels: Labels
    weights: RowWeights
    unit: Tensor
    unscaled: Pullback


def _sweep(ctx: Any, problem: Problem, labels: Labels, weights: RowWeights) -> tuple[RowSums, Tensor, Pullback]:
    """The sums, a unit, and the gradients as multiples of that unit."""
    stacked = torch.stack(weights)
    unit = torch.nn.functional.pad(stacked.flatten().abs(), (0, 1), value=1e-30).amax() / LARGEST_WEIGHT
    swept = sweep(problem, labels, stacked / unit, *needs_of(ctx), ctx.backend)
    return RowSums(*swept.sums), unit, Pullback(*swept.gradients, swept.dbias)


def _scaled(unscaled: Pullback, factor: Tensor) -> Pullback:
    return Pullback._make(x if x is None else x * factor for x in unscaled)


def _scale_kept(grad: Tensor, problem: Problem, more: More) -> Pullback:
    kept = unflatten(_Kept, iter(more))
    return _scaled(kept.unscaled, grad * kept.unit)


def _plain_total(problem: Problem, more: More) -> Tensor:
    kept = unflatten(_Kept, iter(more))
    return row_losses(plain_sums(plain.scores(problem), kept.labels), kept.labels, kept.weights).sum()


class _Total(torch.autograd.Function):
    """Forward makes the gradients, and backward only scales them."""

    @staticmethod
    def forward(ctx: Any, call: Any, *fields: Any) -> Tensor:
        problem, ctx.backend = Problem._make(fields), call.backend
        sums, unit, unscaled = _sweep(ctx, problem, call.labels, call.weights)
        save(ctx, problem, *flatten(_Kept(call.labels, call.weights, unit, unscaled)))
        return row_losses(sums, call.labels, call.weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return run_backward(Rule(_scale_kept, _plain_total), grad, *restore(ctx))


def _sweep_again(ctx: Any, grad: Tensor, problem: Problem, labels: More) -> Pullback:
    by = RowSums(*grad)
    weights = RowWeights(torch.zeros_like(by.peak), by.log_total, by.picked, by.weighted)
    _, unit, unscaled = _sweep(ctx, problem, Labels(*labels), weights)
    return _scaled(unscaled, unit)


def _plain_stack(problem: Problem, labels: More) -> Tensor:
    return torch.stack(plain_sums(plain.scores(problem), Labels(*labels)))


class _Sums(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *fields: Any) -> Tensor:
        return sweep(Problem._make(fields), call.labels, None, Needs(), False, call.backend).sums

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, *fields = inputs
        ctx.backend = call.backend
        save(ctx, Problem._make(fields), *call.labels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return run_backward(Rule(partial(_sweep_again, ctx), _plain_stack), grad, *restore(ctx))


def _projected(problem: Problem, backend: str) -> Problem:
    return problem.between(*(project(x, problem.features, backend) for x in (problem.a, problem.b)))


def row_sums(problem: Problem, labels: Labels, backend: str) -> RowSums:
    sums = RowSums(*_Sums.apply(_Call(backends.pinned(backend), labels), *_projected(problem, backend)))
    return sums._replace(peak=sums.peak.detach())


def total_loss(problem: Problem, labels: Labels, weights: RowWeights, backend: str) -> Tensor:
    # Under a transform, forward cannot tell which gradients will be wanted.
    if under_transform() or not is_differentiated(*problem.tensors):
        return row_losses(row_sums(problem, labels, backend), labels, weights).sum()
    return _Total.apply(_Call(backend, labels, weights), *_projected(problem, backend))
