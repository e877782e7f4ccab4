"""Scores or measures of every row of a against every row of b, with their gradients."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.core.torch_private import is_differentiated, is_ordinary, no_autocast
from tversky_kernels.core.values import (
    Gradients,
    Needs,
    Problem,
    Saved,
    Scored,
    dense,
    new_gradients,
    new_scores,
    scalar_dtype,
    zeros_beside,
)
from tversky_kernels.ops.autograd import for_inputs, needs_of, restore, run_backward, save
from tversky_kernels.ops.registry import kernel_op


class Call(NamedTuple):
    backend: str
    dtype: torch.dtype


def _no_scores(problem: Problem, call: Call, keep: bool) -> Scored:
    return new_scores(problem, call.dtype, keep, zeros_beside(problem.a))


@kernel_op(_no_scores, by_row=("out", "pa", "sums"))
def forward(problem: Problem, call: Call, keep: bool) -> Scored:
    backend = backends.get(call.backend, problem.a.device)
    if 0 in problem.pairs:
        return _no_scores(problem, call, keep)
    out, saved = backend.forward(problem.contiguous(), call.dtype, keep)
    return Scored(out, Saved(*map(dense, saved)) if keep else Saved())


def _no_gradients(grad: Tensor, problem: Problem, saved: Saved, needs: Needs, backend: str) -> Gradients:
    return new_gradients(problem, needs, problem.a.dtype, zeros_beside(grad))


@kernel_op(_no_gradients)
def backward(grad: Tensor, problem: Problem, saved: Saved, needs: Needs, backend: str) -> Gradients:
    if grad.numel() == 0:
        return _no_gradients(grad, problem, saved, needs, backend)
    gradients = backends.get(backend, grad.device).backward(grad.contiguous(), problem.contiguous(), saved, needs)
    dtypes = problem.a.dtype, problem.a.dtype, problem.a.dtype, scalar_dtype(problem)
    return Gradients._make(g if g is None else g.to(d).contiguous() for g, d in zip(gradients, dtypes, strict=True))


def _dispatch(needs: Needs, backend: str, grad: Tensor, problem: Problem, saved: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(backward(grad, problem, Saved(*saved), needs, backend))


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    (problem, saved), (needs, needs_bias) = restore(ctx), needs_of(ctx)
    if ctx.eager and not torch.is_grad_enabled() and is_ordinary(grad):
        with no_autocast():
            gradients = ctx.eager.backward(grad.contiguous(), problem, Saved(*saved), needs)
    else:
        gradients = Gradients(*run_backward(partial(_dispatch, needs, ctx.backend), grad, problem, saved))
    dbias = None
    if needs_bias and problem.bias is not None:
        dbias = grad.sum(tuple(range(grad.dim() - 1)), dtype=torch.promote_types(grad.dtype, problem.bias.dtype))
    return for_inputs(gradients, dbias, problem)


class _Dispatched(torch.autograd.Function):
    """For compilers, transforms and tensor subclasses."""

    generate_vmap_rule = True
    backward = staticmethod(_gradients)

    @staticmethod
    def forward(call: Call, *fields: Any) -> Any:
        out, saved = forward(Problem._make(fields), call, True)
        return out, *saved

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        (call, *fields), (_, *saved) = inputs, output
        ctx.backend, ctx.eager = call.backend, None
        save(ctx, Problem._make(fields), *saved)
        ctx.mark_non_differentiable(*(x for x in saved if x is not None))
        ctx.set_materialize_grads(False)


class _Eager(torch.autograd.Function):
    """Straight to the backend. The dispatcher and `setup_context` together cost as much as a small head's work."""

    backward = staticmethod(_gradients)

    @staticmethod
    def forward(ctx: Any, call: Call, *fields: Any) -> Tensor:
        problem = Problem._make(fields)
        ctx.backend, ctx.eager = call.backend, backends.get(call.backend, problem.a.device)
        with no_autocast():
            out, saved = ctx.eager.forward(problem, call.dtype, True)
        save(ctx, problem, *saved)
        return out


def scores(problem: Problem, backend: str, dtype: torch.dtype) -> Tensor:
    tensors, device = problem.tensors, problem.a.device
    if is_ordinary(*tensors) and problem.a.numel() and problem.b.numel():
        if is_differentiated(*tensors):
            return _Eager.apply(Call(backends.resolve(backend, device), dtype), *problem.contiguous())
        with no_autocast():
            return backends.get(backend, device).forward(problem.contiguous(), dtype, False).out
    if is_differentiated(*tensors):
        return _Dispatched.apply(Call(backends.pinned(backend, device), dtype), *problem)[0]
    return forward(problem, Call(backend, dtype), False).out
