"""Scores or measures of every row of a against every row of b, with their gradients.

a is [N, d] and b [M, d], or both have one batch axis in front. Every backend saves the same tensors.
"""

from typing import Any

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.backends.base import Backend, Forward, Gradients, Needs, Scalars, accumulator, pairs_shape
from tversky_kernels.ops.library import (
    PLAN,
    SCALARS,
    is_differentiated,
    is_ordinary,
    kernel_op,
    pin_backend,
    run_backward,
    split_scalars,
    vmap_by_loop,
)
from tversky_kernels.plan import Plan, make_plan


def dense(*tensors: Any) -> list[Any]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


def _fake_forward(a: Tensor, b: Tensor, features: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    _theta, _alpha, _beta, _bias, dtype, keep, *options, _backend = rest
    plan, pairs = make_plan(*options), pairs_shape(a, b)
    projected = keep and features is not None
    pa, pb = (x.new_empty((*x.shape[:-1], features.shape[0]) if projected else 0) for x in (a, b))  # type: ignore[union-attr]
    sums = (len(plan.statistics), *pairs) if keep and not plan.folded else 0
    return a.new_empty((*plan.output_axes, *pairs), dtype=dtype), pa, pb, a.new_empty(sums, dtype=accumulator(a.dtype))


def _vmap_forward(info: Any, axes: tuple[Any, ...], a: Tensor, b: Tensor, *rest: Any) -> tuple[Any, Any]:
    if b.dim() == 3 or any(axis is not None for axis in axes[1:]):
        return vmap_by_loop(forward_op, info, axes, a, b, *rest)
    a = a.movedim(axes[0], 0)
    out, pa, pb, sums = forward_op(a.flatten(0, 1), b, *rest)
    (out, pa, sums), axes = zip(
        *((x.unflatten(-2, a.shape[:2]), x.dim() - 2) if x.dim() > 1 else (x, None) for x in (out, pa, sums)),
        strict=True,
    )
    return (out, pa, pb, sums), (axes[0], axes[1], None, axes[2])


@kernel_op(
    f"_scores(Tensor a, Tensor b, Tensor? features, {SCALARS}, Tensor? bias, ScalarType dtype, bool keep, {PLAN})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_forward,
    _vmap_forward,
)
def forward_op(a: Tensor, b: Tensor, features: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """The output and, with `keep`, both projections and the sums. What backward will not need is left empty."""
    theta, alpha, beta, bias, dtype, keep, *options, name = rest
    backend = backends.get(name, a.device)
    if a.numel() == 0 or b.numel() == 0:
        return tuple(x.zero_() for x in _fake_forward(a, b, features, *rest))
    a, b, features, bias = dense(a, b, features, bias)
    out, pa, pb, sums = backend.forward(a, b, features, (theta, alpha, beta), bias, make_plan(*options), dtype, keep)
    if not keep or features is None:
        pa, pb = a.new_empty(0), a.new_empty(0)
    return out, pa, pb, sums if keep and sums is not None else a.new_empty(0, dtype=accumulator(a.dtype))


def fake_gradients(a: Tensor, b: Tensor, features: Tensor | None, needs: list[bool]) -> tuple[Tensor, ...]:
    """The gradients of a, b, the bank and the three scalars, each empty unless needed."""
    shapes = a.shape, b.shape, 0 if features is None else features.shape, 3
    dtypes = a.dtype, a.dtype, a.dtype, accumulator(a.dtype)
    return tuple(a.new_zeros(s if need else 0, dtype=d) for s, d, need in zip(shapes, dtypes, needs, strict=True))


def as_outputs(gradients: Gradients, a: Tensor) -> tuple[Tensor, ...]:
    dtypes = a.dtype, a.dtype, a.dtype, accumulator(a.dtype)
    return tuple(
        a.new_empty(0, dtype=d) if g is None else g if g.dtype == d else g.to(d)
        for g, d in zip(gradients, dtypes, strict=True)
    )


@kernel_op(
    f"_scores_backward(Tensor grad, Tensor a, Tensor b, Tensor? features, {SCALARS}, Tensor? pa, Tensor? pb, "
    f"Tensor? sums, bool[] needs, {PLAN}) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda grad, a, b, features, *rest: fake_gradients(a, b, features, rest[6]),
)
def backward_op(grad: Tensor, a: Tensor, b: Tensor, features: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    *tensors, needs = rest[:7]
    *options, name = rest[7:]
    if grad.numel() == 0:
        return fake_gradients(a, b, features, needs)
    saved = dense(a, b, features, *tensors)
    return as_outputs(_backward(backends.get(name, a.device), grad, saved, make_plan(*options), Needs(*needs)), a)


def _backward(backend: Backend, grad: Tensor, saved: Any, plan: Plan, needs: Needs) -> Gradients:
    a, b, features, theta, alpha, beta, pa, pb, sums = saved
    projections = (a, b) if features is None else (pa, pb)
    result = Forward(grad.contiguous(), *projections, None if plan.folded else sums)
    return backend.backward(result, a, b, features, (theta, alpha, beta), plan, needs)


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    saved, wanted, plan = ctx.saved_tensors, ctx.needs_input_grad, ctx.plan
    if grad is None:
        return (None,) * len(wanted)
    needs = Needs(wanted[0], wanted[1], wanted[2], wanted[3] or wanted[4] or wanted[5])
    if ctx.direct and not torch.is_grad_enabled() and is_ordinary(grad):
        with torch._C._DisableAutocast():
            da, db, dfeatures, dscalars = _backward(ctx.direct, grad, saved, plan, needs)
    else:
        gradients = run_backward(backward_op, (grad, *saved), list(needs), *plan.options, ctx.backend)
        da, db, dfeatures, dscalars = (g if need else None for g, need in zip(gradients, needs, strict=True))
    dbias = grad.sum(tuple(range(grad.dim() - 1)), dtype=accumulator(grad.dtype)) if wanted[6] else None
    return da, db, dfeatures, *split_scalars(dscalars, saved[3:6], wanted[3:6]), dbias, None, None, None


class _Scores(torch.autograd.Function):
    """Through the dispatcher, for compilers, transforms and tensor subclasses."""

    generate_vmap_rule = True
    backward = staticmethod(_gradients)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        *tensors, plan, backend, dtype = inputs
        return forward_op(*tensors, dtype, True, *plan.options, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.plan, ctx.backend, ctx.direct = inputs[7], inputs[8], None
        ctx.save_for_backward(*inputs[:6], *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)


class _DirectScores(torch.autograd.Function):
    """Straight to the backend. The dispatcher and `setup_context` together cost as much as a small head's work."""

    backward = staticmethod(_gradients)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        a, b, features, theta, alpha, beta, bias, ctx.plan, ctx.backend, dtype = inputs
        ctx.direct = backends.get(ctx.backend, a.device)
        with torch._C._DisableAutocast():
            out, pa, pb, sums = ctx.direct.forward(a, b, features, (theta, alpha, beta), bias, ctx.plan, dtype, True)
        ctx.save_for_backward(a, b, features, theta, alpha, beta, pa, pb, sums)
        return out


def scores(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    scalars: Scalars,
    bias: Tensor | None,
    plan: Plan,
    backend: str,
    dtype: torch.dtype,
) -> Tensor:
    tensors = a, b, features, *scalars, bias
    if is_ordinary(*tensors) and a.numel() and b.numel():
        a, b, features, bias = dense(a, b, features, bias)
        if is_differentiated(*tensors):
            return _DirectScores.apply(a, b, features, *scalars, bias, plan, backends.resolve(backend, a.device), dtype)
        with torch._C._DisableAutocast():
            return backends.get(backend, a.device).forward(a, b, features, scalars, bias, plan, dtype, False).out
    if is_differentiated(*tensors):
        return _Scores.apply(*tensors, plan, pin_backend(backend, a.device), dtype)[0]
    return forward_op(*tensors, dtype, False, *plan.options, backend)[0]
