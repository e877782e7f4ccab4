"""The operators whose results, multiplied together, give the contrast score: a backend's own operands."""

from functools import partial
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.backends.choice import AUTO
from tversky_kernels.backends.pipeline import Backend
from tversky_kernels.backends.primitives import Pulled
from tversky_kernels.core import formulas, plain
from tversky_kernels.core.options import ScoreOptions
from tversky_kernels.core.plan import FOLDED_SCORE, Kinds, Plan, Statistic, make_plan
from tversky_kernels.core.torch_private import apply_untransformed, is_ordinary
from tversky_kernels.core.values import Gradients, Needs, Problem, new_gradients, scalar_dtype, zeros_beside
from tversky_kernels.ops.autograd import More, Pullback, Rule, restore, run_backward, save
from tversky_kernels.ops.inputs import as_problem
from tversky_kernels.ops.projection import project
from tversky_kernels.ops.registry import kernel_op, public_op
from tversky_kernels.ops.routes import takes_plain_form


class _Call(NamedTuple):
    kinds: Kinds  # one or two
    backend: str


def _no_operands(problem: Problem, kinds: list[int], backend: str) -> Tensor:
    return problem.a.new_empty((problem.a.shape[0], len(kinds) * problem.a.shape[1]))


@kernel_op(_no_operands, by_row=("out",))
def operands(problem: Problem, kinds: list[int], backend: str) -> Tensor:
    """Those of the projections a. The problem's b is not used."""
    own, p = tuple(kinds), problem.a

    def job(chosen: Backend) -> Tensor:
        side, _ = chosen.sides(problem, [Statistic("core", own, own)], ())
        return side.operands[own].to(p.dtype).contiguous()

    return backends.run(backend, p.device, job) if len(p) else _no_operands(problem, kinds, backend)


def _no_gradients(grad: Tensor, problem: Problem, kinds: list[int], backend: str) -> Gradients:
    return new_gradients(
        problem, Needs(da=True, dscalars=tuple(kinds) == FOLDED_SCORE.own), grad.dtype, zeros_beside(grad)
    )


@kernel_op(_no_gradients)
def operands_backward(grad: Tensor, problem: Problem, kinds: list[int], backend: str) -> Gradients:
    def job(chosen: Backend) -> Gradients:
        pulled = Pulled(tuple(kinds), grad.clone(memory_format=torch.contiguous_format))
        dp, rows = chosen.chain([pulled], problem.a, problem, grad.dtype)
        dscalars = None if rows is None else chosen.add_up(rows, scalar_dtype(problem)).to(scalar_dtype(problem))
        return Gradients(dp.to(grad.dtype).contiguous(), None, None, dscalars)

    return backends.run(backend, grad.device, job) if len(grad) else _no_gradients(grad, problem, kinds, backend)


def _backward(call: _Call, grad: Tensor, problem: Problem, more: More) -> Pullback:
    return Pullback(*operands_backward(grad, problem, list(call.kinds), call.backend), None)


class _Operands(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *fields: Any) -> Tensor:
        return operands(Problem._make(fields), list(call.kinds), call.backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *fields = inputs
        save(ctx, Problem._make(fields))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rule = Rule(partial(_backward, ctx.call), lambda problem, _: plain.operands(problem.a, ctx.call.kinds, problem))
        return run_backward(rule, grad, *restore(ctx))


def _plan(options: ScoreOptions) -> Plan:
    plan = make_plan(**options)
    if plan.model not in (formulas.CONTRAST, formulas.FOLDED):
        raise ValueError("model='ratio' divides one sum by another, so its score is not an inner product")
    for name, linear in ("intersection", ("product", "mean", "gmean")), ("difference", ("ignorematch",)):
        if (value := getattr(plan.options, name)) not in linear:
            raise ValueError(
                f"{name}={value!r} compares the two objects' strengths, so its score is not an inner product. "
                f"Vectors exist for {', '.join(map(repr, linear))}"
            )
    return make_plan(**options | {"scale": 1.0})


def _projected(
    x: Tensor, features: Tensor | None, scalars: tuple[Tensor, Tensor, Tensor], plan: Plan, backend: str
) -> Problem:
    problem = as_problem(x, x.new_empty((0, *x.shape[-1:])), features, *scalars, None, plan)
    p = project(problem.a, problem.features, backend)
    return problem.between(p, p.new_empty((0, p.shape[1])))


def _side(problem: Problem, kinds: Kinds, backend: str) -> Tensor:
    if takes_plain_form(backend, *problem.tensors):
        return plain.operands(problem.a, kinds, problem).to(problem.a.dtype)
    calls = (_Call(kinds[start : start + 2], backends.pinned(backend)) for start in range(0, len(kinds), 2))
    apply = apply_untransformed(_Operands) if is_ordinary(*problem.tensors) else _Operands.apply
    parts = [apply(call, *problem) for call in calls]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _target_kinds(plan: Plan) -> Kinds:
    return tuple(dict.fromkeys(kind for statistic in plan.statistics for kind in statistic.other))


@public_op
def query_vectors(
    a: Tensor,
    features: Tensor | None,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    *,
    backend: str = AUTO,
    **options: Unpack[ScoreOptions],
) -> Tensor:
    plan, scale = _plan(options), options.get("scale", 1.0)
    problem = _projected(a, features, (theta, alpha, beta), plan, backend)
    if plan.folded:
        scaled = problem._replace(theta=scale * problem.theta, alpha=scale * problem.alpha, beta=scale * problem.beta)
        out = _side(scaled if a.itemsize > 2 else problem, FOLDED_SCORE.own, backend)
        out = out if a.itemsize > 2 else scale * out  # rounding 16-bit scalars would move all terms the same way
    else:
        # The score is linear in its sums, so a sum's factor is the score of that sum alone.
        units = torch.eye(len(plan.statistics), dtype=plain.numbers_of(problem).theta.dtype, device=a.device)
        terms = [
            (statistic.other, scale * factor * _side(problem, statistic.own, backend))
            for statistic, factor in zip(plan.statistics, plain.finish(units, problem), strict=True)
        ]
        out = torch.cat(
            [torch.stack([x for other, x in terms if other == (kind,)]).sum(0) for kind in _target_kinds(plan)], 1
        )
    return out.to(problem.a.dtype).view(*a.shape[:-1], out.shape[1])


@public_op
def target_vectors(
    b: Tensor, features: Tensor | None, *, backend: str = AUTO, **options: Unpack[ScoreOptions]
) -> Tensor:
    plan, unused = _plan(options), b.new_zeros((), dtype=torch.float32)
    out = _side(_projected(b, features, (unused, unused, unused), plan, backend), _target_kinds(plan), backend)
    return out.view(*b.shape[:-1], out.shape[1])
