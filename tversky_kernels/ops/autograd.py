"""What the `autograd.Function`s share. Each takes one value of its own, and then the fields of a `Problem`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tversky_kernels.core.values import Gradients, Needs, Problem


def needs_of(ctx: Any) -> tuple[Needs, bool]:
    """Which gradients are wanted, and whether the bias's is."""
    _, a, b, features, theta, alpha, beta, bias, _ = ctx.needs_input_grad
    return Needs(a, b, features, theta or alpha or beta), bias


def save(ctx: Any, problem: Problem, *more: Tensor | None) -> None:
    ctx.plan, ctx.extras = problem.plan, len(more)
    ctx.save_for_backward(*more, *problem.tensors)


def restore(ctx: Any) -> tuple[Problem, tuple[Any, ...]]:
    saved = ctx.saved_tensors
    return Problem._make((*saved[ctx.extras :], ctx.plan)), saved[: ctx.extras]


def for_inputs(gradients: Gradients, dbias: Tensor | None, problem: Problem) -> tuple[Tensor | None, ...]:
    dscalars: Any = (None,) * 3
    if gradients.dscalars is not None:
        parts = zip(
            gradients.dscalars.split_with_sizes((1, 1, 1)), (problem.theta, problem.alpha, problem.beta), strict=True
        )
        dscalars = [part if scalar.dim() == 1 else part.view(scalar.shape) for part, scalar in parts]
    return None, gradients.da, gradients.db, gradients.dfeatures, *dscalars, dbias, None


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError("tversky_kernels has first derivatives only: its gradients cannot be differentiated again")


class _Final(torch.autograd.Function):
    """Runs a backward pass. `once_differentiable` would let some second derivatives come out as silent zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(backward: Callable[..., Any], *tensors: Tensor | None) -> Any:
        return backward(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        refuse_second_derivative()


def run_backward(backward: Callable[..., Any], grad: Tensor, problem: Problem, more: tuple[Any, ...]) -> Any:
    """`backward(grad, problem, more)`, as the last derivative."""
    if not torch.is_grad_enabled():
        return backward(grad, problem, more)

    def flat(grad: Tensor, *tensors: Any) -> Any:
        return backward(grad, Problem._make((*tensors[len(more) :], problem.plan)), tensors[: len(more)])

    return _Final.apply(flat, grad, *more, *problem.tensors)
