"""The shared formulas and a call's plan, in the form that Numba kernels take."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tversky_kernels.backends.cpu.simd import tiles
from tversky_kernels.backends.cpu.simd.team import inlined
from tversky_kernels.core import formulas
from tversky_kernels.core.plan import DIFFERENCES, INTERSECTIONS, MODELS, Plan, Statistic, make_plan
from tversky_kernels.core.values import Problem

f = formulas.translate(inlined, int, tiles.FOR_FORMULAS)

# A kernel is compiled for a family of terms: one of these, or a per-feature sum's kind.
PRODUCT, FOLDED, PAIRED_PRODUCT, POPCOUNT = range(-4, 0)
# Kernels are not compiled for each plan. They look it up in these tables, by the number of its layout.
NONE = -1
_PLANS = [make_plan(intersection=i, difference=d, model=m) for i in INTERSECTIONS for d in DIFFERENCES for m in MODELS]
_LAYOUTS = {plan.statistics: plan.planes for plan in _PLANS}
_PROJECTION = Statistic("core", (formulas.RAW,), (formulas.RAW,))
_STATISTICS = sorted({_PROJECTION}.union(*_LAYOUTS))
PROJECTION = _STATISTICS.index(_PROJECTION)
BY_OWN_KINDS = {statistic.own: number for number, statistic in enumerate(_STATISTICS)}  # for those that only one has
# [statistic, term]: an operand's kind, or NONE for the second term of a statistic that has one.
OWN, OTHER = (np.array([(*getattr(s, side), NONE)[:2] for s in _STATISTICS]) for side in ("own", "other"))
# [layout, plane]: a statistic.
STATISTICS = np.array([np.resize(list(map(_STATISTICS.index, layout)), len(formulas.SUMS)) for layout in _LAYOUTS])
# [layout, sum]: a plane, or NO_PLANE.
PLANES = np.array(list(_LAYOUTS.values()))


class Settings(NamedTuple):
    """`formulas.Numbers`, and then the plan. The defaults are for kernels that need none: `finish` only scales."""

    theta: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0
    smoothing: float = 0.0
    scale: float = 1.0
    intersection: int = formulas.CORE
    difference: int = formulas.IGNOREMATCH
    model: int = formulas.FOLDED
    straight_through: int = 0
    layout: int = 0
    planes: int = 1


UNUSED = Settings()


@lru_cache(maxsize=1024)
def _of_plan(plan: Plan) -> tuple[Any, ...]:
    codes = plan.intersection, plan.difference, plan.model, int(plan.options.straight_through)
    return *plan.numbers, *codes, list(_LAYOUTS).index(plan.statistics), len(plan.statistics)


def make_settings(problem: Problem) -> Settings:
    return Settings._make((problem.theta.item(), problem.alpha.item(), problem.beta.item(), *_of_plan(problem.plan)))
