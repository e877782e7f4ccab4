"""The shared formulas and a call's plan, in the form that Numba kernels take."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tversky_kernels import formulas
from tversky_kernels.backends.base import Scalars
from tversky_kernels.backends.cpu import tiles
from tversky_kernels.backends.cpu.team import inlined
from tversky_kernels.plan import PLACES, Plan

f = formulas.translate(inlined, int, tiles.FOR_FORMULAS)

NONE = -1
STATISTICS = [((formulas.RAW, formulas.RAW),), *PLACES]
PROJECTION = 0
# TERMS[statistic, term, side] is an operand's kind, or NONE for the second term of a statistic that has one.
TERMS = np.array([(*statistic, (NONE, NONE))[:2] for statistic in STATISTICS])


class Settings(NamedTuple):
    theta: float
    alpha: float
    beta: float
    smoothing: float
    scale: float
    intersection: int
    difference: int
    model: int
    straight_through: int
    planes: int  # how many statistics the plan has
    statistics: int  # a hexadecimal digit for each: its index in STATISTICS
    slots: int  # a digit for each of the six sums: its plane, or 15


# For kernels that need no plan. `finish` only scales under it.
UNUSED = Settings(0.0, 0.0, 0.0, 0.0, 1.0, 0, 0, formulas.FOLDED, 0, 1, 0, 0)


def _digits(values: Any) -> int:
    return sum((value & 15) << 4 * position for position, value in enumerate(values))


@inlined
def digit(digits: int, position: int) -> int:
    return digits >> 4 * position & 15


@lru_cache(maxsize=1024)
def _fixed_settings(plan: Plan) -> tuple[Any, ...]:
    codes = plan.intersection, plan.difference, plan.model, int(plan.straight_through), len(plan.statistics)
    return plan.smoothing, plan.scale, *codes, _digits(map(STATISTICS.index, plan.statistics)), _digits(plan.slots)


def make_settings(scalars: Scalars, plan: Plan) -> Settings:
    theta, alpha, beta = scalars
    return Settings._make((theta.item(), alpha.item(), beta.item(), *_fixed_settings(plan)))
