"""Which sums over features each reduction needs. A new reduction on these sums is one row and one formula."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Literal

from tversky_kernels import formulas as f

Intersection = Literal[
    "product", "min", "max", "mean", "gmean", "softmin", "pooled_min", "pooled_max", "pooled_gmean", "pooled_softmin"
]
Difference = Literal["ignorematch", "subtractmatch", "pooled_subtractmatch"]
Model = Literal["contrast", "ratio"]

# A statistic is Σ over features and over its terms of left(a)·right(b), given as (left, right) operands.
# LEAST and SOFT_LEAST stand for `feature_term` in place of the product.
Statistic = tuple[tuple[int, int], ...]

PRODUCTS: Statistic = ((f.STRENGTH, f.STRENGTH),)
ROOTS: Statistic = ((f.ROOT, f.ROOT),)
SOFT_MINIMA: Statistic = ((f.SOFT_LEAST, f.SOFT_LEAST),)
MINIMA: Statistic = ((f.LEAST, f.LEAST),)
A_SHARED: Statistic = ((f.STRENGTH, f.PRESENT),)
B_SHARED: Statistic = ((f.PRESENT, f.STRENGTH),)
A_ALONE: Statistic = ((f.STRENGTH, f.ABSENT),)
B_ALONE: Statistic = ((f.ABSENT, f.STRENGTH),)
# The default score is linear in its three products, so they fold into two: (θa − β[a = 0])·b − αa·[b = 0].
FOLDED_SCORE: Statistic = ((f.FOLDED_SHARED, f.STRENGTH), (f.FOLDED_ALONE, f.ABSENT))

# Each statistic's place among the six sums that `formulas.measure` takes.
PLACES = {PRODUCTS: 0, ROOTS: 0, SOFT_MINIMA: 0, FOLDED_SCORE: 0, MINIMA: 1}
PLACES |= {A_SHARED: 2, B_SHARED: 3, A_ALONE: 4, B_ALONE: 5}
SUMS = 6

INTERSECTIONS = {
    "product": (f.CORE, {PRODUCTS}),
    "min": (f.MIN, {MINIMA}),
    "max": (f.MAX, {MINIMA, A_SHARED, B_SHARED}),
    "mean": (f.MEAN, {A_SHARED, B_SHARED}),
    "gmean": (f.CORE, {ROOTS}),
    "softmin": (f.CORE, {SOFT_MINIMA}),
    "pooled_min": (f.POOLED_MIN, {A_SHARED, B_SHARED}),
    "pooled_max": (f.POOLED_MAX, {A_SHARED, B_SHARED}),
    "pooled_gmean": (f.POOLED_GMEAN, {A_SHARED, B_SHARED}),
    "pooled_softmin": (f.POOLED_SOFTMIN, {A_SHARED, B_SHARED}),
}
DIFFERENCES = {
    "ignorematch": (f.IGNOREMATCH, {A_ALONE, B_ALONE}),
    "subtractmatch": (f.SUBTRACTMATCH, {MINIMA, A_SHARED, B_SHARED}),
    "pooled_subtractmatch": (f.POOLED_SUBTRACTMATCH, {A_SHARED, B_SHARED, A_ALONE, B_ALONE}),
}
MODELS = {"contrast": f.CONTRAST, "ratio": f.RATIO}

PER_FEATURE = (f.LEAST, f.SOFT_LEAST)
MEMBERSHIPS = (f.PRESENT, f.ABSENT)
HOLDS_SCALARS = (f.FOLDED_SHARED, f.FOLDED_ALONE)


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a backend needs to know about a call, apart from its tensors."""

    options: tuple[str, str, str, float, float, bool]  # the arguments of `make_plan`, as the ops pass them
    statistics: tuple[Statistic, ...]
    slots: tuple[int, ...]  # for each of the six sums, its index in `statistics`, or -1
    intersection: int
    difference: int
    model: int
    smoothing: float
    scale: float
    straight_through: bool
    per_feature: bool  # whether some statistic is not a matrix product

    @property
    def folded(self) -> bool:
        return self.model == f.FOLDED

    @property
    def output_axes(self) -> tuple[int, ...]:
        """The axes that the output has in front of the pairs'."""
        return (3,) if self.model == f.MEASURES else ()

    def passes_gradient(self, kind: int) -> bool:
        return self.straight_through or kind not in MEMBERSHIPS


@lru_cache(maxsize=1024)
def make_plan(
    intersection: str, difference: str, model: str, smoothing: float, scale: float, straight_through: bool
) -> Plan:
    """The plan for checked options. The model "measures" returns common, a_only and b_only uncombined."""
    for name, value in ("smoothing", smoothing), ("scale", scale):
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, which gets no gradient; got {type(value).__name__}")
    intersection_code, for_common = INTERSECTIONS[intersection]
    difference_code, for_distinct = DIFFERENCES[difference]
    statistics = tuple(sorted(for_common | for_distinct, key=PLACES.__getitem__))
    model_code = f.MEASURES if model == "measures" else MODELS[model]
    if model_code == f.CONTRAST and statistics == (PRODUCTS, A_ALONE, B_ALONE):
        model_code, statistics = f.FOLDED, (FOLDED_SCORE,)
    places = [PLACES[statistic] for statistic in statistics]
    return Plan(
        options=(intersection, difference, model, smoothing, scale, straight_through),
        statistics=statistics,
        slots=tuple(places.index(place) if place in places else -1 for place in range(SUMS)),
        intersection=intersection_code,
        difference=difference_code,
        model=model_code,
        smoothing=float(smoothing),
        scale=float(scale),
        straight_through=bool(straight_through),
        per_feature=MINIMA in statistics or SOFT_MINIMA in statistics,
    )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_options(intersection: str, difference: str, model: str = "contrast") -> None:
    if difference == "substractmatch":
        raise ValueError(
            "difference='substractmatch' means two things in other packages: use 'subtractmatch' to subtract "
            "feature by feature, or 'pooled_subtractmatch' for a model trained with the authors' package"
        )
    check_choice("intersection", intersection, INTERSECTIONS)
    check_choice("difference", difference, DIFFERENCES)
    check_choice("model", model, MODELS)
