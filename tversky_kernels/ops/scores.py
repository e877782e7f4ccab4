"""Scores or measures of every row of a against every row of b, with their gradients."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.backends.choice import asked_for
from tversky_kernels.core import plain
from tversky_kernels.core.torch_private import (
    apply_untransformed,
    has_tangents,
    is_differentiated,
    is_ordinary,
    no_autocast,
)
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
from tversky_kernels.ops.autograd import More, Pullback, Rule, for_inputs, needs_of, restore, run_backward, save
from tversky_kernels.ops.registry import kernel_op
from tversky_kernels.ops.routes import takes_plain_form


class Call(NamedTuple):
    backend: str
    dtype: torch.dtype


def _forward(problem: Problem, call: Call, keep: bool) -> Scored:
    return backends.run(
        call.backend, problem.a.device, lambda chosen: chosen.forward(problem.contiguous(), call.dtype, keep)
    )


def _backward(grad: Tensor, problem: Problem, saved: Saved, needs: Needs, backend: str) -> Gradients:
    return backends.run(
        backend, grad.device, lambda chosen: chosen.backward(grad.contiguous(), problem.contiguous(), saved, needs)
    )


def _no_scores(problem: Problem, call: Call, keep: bool) -> Scored:
    return new_scores(problem, call.dtype, keep, zeros_beside(problem.a))


@kernel_op(_no_scores, by_row=("out", "pa", "sums"))
def forward(problem: Problem, call: Call, keep: bool) -> Scored:
    if not (problem.a.numel() and problem.b.numel()):
        return _no_scores(problem, call, keep)
    out, saved = _forward(problem, call, keep)
    return Scored(out, Saved(*map(dense, saved)) if keep else Saved())


def _as_declared(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return dense(x if x is None or x.dtype == dtype else x.to(dtype))


def _no_gradients(grad: Tensor, problem: Problem, saved: Saved, needs: Needs, backend: str) -> Gradients:
    return new_gradients(problem, needs, problem.a.dtype, zeros_beside(grad))


@kernel_op(_no_gradients)
def backward(grad: Tensor, problem: Problem, saved: Saved, needs: Needs, backend: str) -> Gradients:
    if grad.numel() == 0:
        return _no_gradients(grad, problem, saved, needs, backend)
    gradients = _backward(grad, problem, saved, needs, backend)
    dtypes = problem.a.dtype, problem.a.dtype, problem.a.dtype, scalar_dtype(problem)
    return Gradients._make(map(_as_declared, gradients, dtypes))


def _pullback(ctx: Any, run: Any, grad: Tensor, problem: Problem, saved: More) -> Pullback:
    (needs, needs_bias), dbias = needs_of(ctx), None
    if needs_bias and problem.bias is not None:
        dbias = grad.sum(tuple(range(grad.dim() - 1)), dtype=torch.promote_types(grad.dtype, problem.bias.dtype))
    return Pullback._make((*run(grad, problem, Saved(*saved), needs, ctx.backend), dbias))


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    problem, saved = restore(ctx)
    if ctx.eager and not torch.is_grad_enabled() and is_ordinary(grad) and not has_tangents(grad):
        with no_autocast():
            return for_inputs(_pullback(ctx, _backward, grad, problem, saved), problem)
    return run_backward(Rule(partial(_pullback, ctx, backward), lambda x, _: plain.scores(x)), grad, problem, saved)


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
        ctx.backend, ctx.eager = call.backend, False
        save(ctx, Problem._make(fields), *saved)
        ctx.mark_non_differentiable(*(x for x in saved if x is not None))
        ctx.set_materialize_grads(False)


class _Eager(torch.autograd.Function):
    """Straight to the backend. The dispatcher and `setup_context` together cost as much as a small head's work."""

    backward = staticmethod(_gradients)

    @staticmethod
    def forward(ctx: Any, call: Call, *fields: Any) -> Tensor:
        problem = Problem._make(fields)
        ctx.backend, ctx.eager = call.backend, True
        with no_autocast():
            out, saved = _forward(problem, call, True)
        save(ctx, problem, *saved)
        return out


_apply_eagerly = apply_untransformed(_Eager)


def scores(problem: Problem, backend: str, dtype: torch.dtype) -> Tensor:
    tensors = problem.tensors
    if takes_plain_form(backend, *tensors):
        return plain.scores(problem).to(dtype)
    trained = is_differentiated(*tensors)
    if is_ordinary(*tensors) and problem.a.numel() and problem.b.numel():
        if trained:
            return _apply_eagerly(Call(asked_for(backend), dtype), *problem)
        with no_autocast():
            return _forward(problem, Call(backend, dtype), False).out
    if trained:
        return _Dispatched.apply(Call(backends.pinned(backend), dtype), *problem)[0]
    return forward(problem, Call(backend, dtype), False).out
