"""What the `autograd.Function`s share. Each takes one value of its own, and then the fields of a `Problem`.

First derivatives come from a backend. Every further one differentiates the plain form of the same function.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tversky_kernels.core.torch_private import has_tangents
from tversky_kernels.core.values import Needs, Problem

More = tuple[Any, ...]  # what a function saves besides its problem; none of it gets a gradient


class Pullback(NamedTuple):
    da: Tensor | None
    db: Tensor | None
    dfeatures: Tensor | None
    dscalars: Tensor | None
    dbias: Tensor | None


INPUTS: Any = Pullback._make([("a",), ("b",), ("features",), ("theta", "alpha", "beta"), ("bias",)])
ALL = (True,) * len(INPUTS)


class Rule(NamedTuple):
    backward: Callable[[Tensor, Problem, More], Pullback]
    plain: Callable[[Problem, More], Tensor]  # the forward pass


def needs_of(ctx: Any) -> tuple[Needs, bool]:
    """Which gradients are wanted, and whether the bias's is."""
    _, a, b, features, theta, alpha, beta, bias, _ = ctx.needs_input_grad
    return Needs(a, b, features, theta or alpha or beta), bias


def save(ctx: Any, problem: Problem, *more: Tensor | None) -> None:
    ctx.plan, ctx.more = problem.plan, len(more)
    ctx.save_for_backward(*more, *problem.tensors)


def restore(ctx: Any) -> tuple[Problem, More]:
    saved = ctx.saved_tensors
    return Problem._make((*saved[ctx.more :], ctx.plan)), saved[: ctx.more]


def for_inputs(pullback: Pullback, problem: Problem) -> tuple[Tensor | None, ...]:
    dscalars: Any = (None,) * 3
    if pullback.dscalars is not None:
        dscalars, scalars = pullback.dscalars.split_with_sizes((1, 1, 1)), (problem.theta, problem.alpha, problem.beta)
        if not problem.theta.ndim == problem.alpha.ndim == problem.beta.ndim == 1:
            dscalars = map(Tensor.view_as, dscalars, scalars)
    return None, pullback.da, pullback.db, pullback.dfeatures, *dscalars, pullback.dbias, None


def run_backward(rule: Rule, grad: Tensor, problem: Problem, more: More) -> tuple[Tensor | None, ...]:
    """`torch.func.grad` runs backward with gradients on, so that alone does not send a call to the plain form."""
    if has_tangents(grad):
        return for_inputs(_plain_backward(rule, grad, problem, more), problem)
    if torch.is_grad_enabled():
        return for_inputs(Pullback(*_FirstDerivative.apply((rule, more), grad, *problem)), problem)
    return for_inputs(rule.backward(grad, problem, more), problem)


def _present(problem: Problem) -> dict[str, Any]:
    return {name: x for name, x in problem._asdict().items() if isinstance(x, Tensor)}


def _plain_backward(rule: Rule, grad: Tensor, problem: Problem, more: More, wanted: Sequence[bool] = ALL) -> Pullback:
    """`wanted` has a flag for each field of the result."""
    tensors = _present(problem)
    chosen = {name: tensors[name] for names in compress(INPUTS, wanted) for name in names if name in tensors}
    out, pull, *_ = torch.func.vjp(lambda tensors: rule.plain(problem._replace(**tensors), more), chosen)
    (by,) = pull(grad.to(out.dtype))
    dscalars = torch.cat([by[name].reshape(1) for name in INPUTS.dscalars]) if "theta" in by else None
    return Pullback(by.get("a"), by.get("b"), by.get("features"), dscalars, by.get("bias"))


class _FirstDerivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: tuple[Rule, More], grad: Tensor, *fields: Any) -> Any:
        rule, more = call
        return tuple(rule.backward(grad, Problem._make(fields), more))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        (ctx.rule, more), grad, *fields = inputs
        save(ctx, Problem._make(fields), grad, *more)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, (grad, *more) = restore(ctx)

        if not any(wanted := [weight is not None for weight in weights]):
            return (None,) * len(ctx.needs_input_grad)

        def weighted(grad: Tensor, tensors: dict[str, Any]) -> Any:
            first: Any = _plain_backward(ctx.rule, grad, problem._replace(**tensors), tuple(more), wanted)
            return sum((x * weight).sum() for x, weight in zip(first, weights, strict=True) if weight is not None)

        dgrad, by = torch.func.grad(weighted, (0, 1))(grad, _present(problem))
        return None, dgrad, *map(by.get, Problem._fields)
