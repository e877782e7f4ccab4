"""The score in differentiable PyTorch ops, for higher derivatives and for export.

It runs the shared formulas, on primitives whose derivatives of every order keep the conventions of docs/model.md.
A per-feature sum holds a value for each pair and feature.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels.core import formulas
from tversky_kernels.core.plan import NO_PLANE, Kinds, Plan
from tversky_kernels.core.torch_private import is_autocast
from tversky_kernels.core.values import Problem, accumulator

_PRIMITIVES = {name: getattr(formulas, name) for name in ("divide", "log", "minimum", "relu", "where")} | {
    "exp": lambda x: x.clamp(max=60).exp(),  # it only ever stands in a denominator
    "sqrt": lambda x: torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt()),
    "maximum": torch.maximum,
    "hide_rounding": lambda x: x - x.detach().clamp(max=0),
    # A soft minimum is smooth at a tie, so long as both of its parts take the same side.
    "lesser": lambda x, y: torch.where(x < y, x, y),
    "distance": lambda x, y: torch.where(x < y, y - x, x - y),
}
f: Any = formulas.translate(lambda function: function, int, _PRIMITIVES)


def numbers_of(problem: Problem) -> formulas.Numbers:
    scalars = (s.reshape(()).to(accumulator(problem.a.dtype)) for s in (problem.theta, problem.alpha, problem.beta))
    return formulas.Numbers(*scalars, *problem.plan.numbers)


def finish(sums: Any, problem: Problem) -> Tensor:
    plan, numbers = problem.plan, numbers_of(problem)
    if plan.folded:
        (out,) = sums
    else:
        measured = f.measure(six_sums(sums, plan), plan.intersection, plan.difference)
        if plan.model == f.MEASURES:
            return torch.stack(measured)
        out = f.score(measured, plan.model, numbers)
    return out * numbers.scale if problem.bias is None else out * numbers.scale + problem.bias


def six_sums(sums: Any, plan: Plan) -> list[Any]:
    return [0.0 if plane == NO_PLANE else sums[plane] for plane in plan.planes]


def operands(p: Tensor, kinds: Kinds, problem: Problem) -> Tensor:
    p, numbers, parts = p.to(accumulator(p.dtype)), numbers_of(problem), []
    by_membership = {f.PRESENT: 1.0, f.ABSENT: -1.0, f.FOLDED_SHARED: numbers.beta}
    for kind in kinds:
        parts.append(f.operand(p, kind, numbers).to(p.dtype))
        if problem.plan.options.straight_through and kind in by_membership:
            soft = f.sigmoid(p * f.step_sharpness(p.detach().square().mean(-1, keepdim=True)))
            parts[-1] = parts[-1] + by_membership[kind] * (soft - soft.detach())
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def scores(problem: Problem) -> Tensor:
    """In the accumulator's dtype."""
    device = problem.a.device
    with torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext():  # an export records this
        pa, pb = (x if problem.features is None else F.linear(x, problem.features) for x in (problem.a, problem.b))
        sums = []
        for statistic in problem.plan.statistics:
            x, y = operands(pa, statistic.own, problem), operands(pb, statistic.other, problem)
            if statistic.per_feature:
                sums.append(f.feature_term(x.unsqueeze(-2), y.unsqueeze(-3), *statistic.own).sum(-1))
            else:
                sums.append(x @ y.transpose(-1, -2))
        return finish(sums, problem)
