"""Autograd for the sweep over the logits: one sweep for a summed loss, and two where each row has its own gradient."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.core.softmax import Labels, RowSums, RowWeights
from tversky_kernels.core.torch_private import is_differentiated, under_transform
from tversky_kernels.core.values import Gradients, Needs, Problem
from tversky_kernels.ops.autograd import for_inputs, needs_of, restore, run_backward, save
from tversky_kernels.ops.logits import sweep
from tversky_kernels.ops.objective import row_losses
from tversky_kernels.ops.projection import project

# The sweep gets weights of this size, whatever the batch and the loss scale, so that float16 holds softmax − target.
LARGEST_WEIGHT = 64


class _Call(NamedTuple):
    backend: str
    labels: Labels
    weights: RowWeights | None = None


def _sweep(ctx: Any, problem: Problem, labels: Labels, weights: RowWeights) -> tuple[RowSums, tuple[Any, ...]]:
    """The sums, and what `_scaled` takes."""
    stacked = torch.stack(weights)
    unit = torch.nn.functional.pad(stacked.flatten().abs(), (0, 1), value=1e-30).amax() / LARGEST_WEIGHT
    swept = sweep(problem, labels, stacked / unit, *needs_of(ctx), ctx.backend)
    return RowSums(*swept.sums), (unit, swept.dbias, *swept.gradients)


def _scaled(grad: Tensor | float, problem: Problem, unscaled: tuple[Any, ...]) -> tuple[Any, ...]:
    unit, *gradients = unscaled
    factor = grad * unit
    return tuple(g if g is None else g * factor for g in gradients)


class _Total(torch.autograd.Function):
    """Forward makes the gradients, and backward only scales them."""

    @staticmethod
    def forward(ctx: Any, call: Any, *fields: Any) -> Tensor:
        problem, ctx.backend = Problem._make(fields), call.backend
        sums, unscaled = _sweep(ctx, problem, call.labels, call.weights)
        save(ctx, problem, *unscaled)
        return row_losses(sums, call.labels, call.weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        problem, unscaled = restore(ctx)
        dbias, *gradients = run_backward(_scaled, grad, problem, unscaled)
        return for_inputs(Gradients(*gradients), dbias, problem)


def _sweep_again(ctx: Any, grad: Tensor, problem: Problem, labels: tuple[Any, ...]) -> tuple[Any, ...]:
    by = RowSums(*grad)
    weights = RowWeights(torch.zeros_like(by.peak), by.log_total, by.picked, by.weighted)
    return _scaled(1.0, problem, _sweep(ctx, problem, Labels(*labels), weights)[1])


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
        problem, labels = restore(ctx)
        dbias, *gradients = run_backward(partial(_sweep_again, ctx), grad, problem, labels)
        return for_inputs(Gradients(*gradients), dbias, problem)


def _projected(problem: Problem, backend: str) -> Problem:
    return problem.between(*(project(x, problem.features, backend) for x in (problem.a, problem.b)))


def row_sums(problem: Problem, labels: Labels, backend: str) -> RowSums:
    sums = RowSums(
        *_Sums.apply(_Call(backends.pinned(backend, problem.a.device), labels), *_projected(problem, backend))
    )
    return sums._replace(peak=sums.peak.detach())


def total_loss(problem: Problem, labels: Labels, weights: RowWeights, backend: str) -> Tensor:
    # Under a transform, forward cannot tell which gradients will be wanted.
    if under_transform() or not is_differentiated(*problem.tensors):
        return row_losses(row_sums(problem, labels, backend), labels, weights).sum()
    return _Total.apply(_Call(backend, labels, weights), *_projected(problem, backend))
