"""Which sums over features each reduction needs. A new reduction on these sums is one row and one formula."""

import json
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tversky_kernels.core import formulas as f
from tversky_kernels.core.options import MeasureOptions, Options, ScoreOptions

Kinds = tuple[int, ...]  # operands that lie side by side


class Statistic(NamedTuple):
    """Σ over features of own(a)·other(b). LEAST and SOFT_LEAST stand for `feature_term` in place of the product."""

    name: str  # which of `formulas.SUMS` it is
    own: Kinds
    other: Kinds

    @property
    def per_feature(self) -> bool:
        return self.own in ((f.LEAST,), (f.SOFT_LEAST,))

    def mirrored(self) -> "Statistic":
        return Statistic(self.name, self.other, self.own)


PRODUCTS = Statistic("core", (f.STRENGTH,), (f.STRENGTH,))
ROOTS = Statistic("core", (f.ROOT,), (f.ROOT,))
SOFT_MINIMA = Statistic("core", (f.SOFT_LEAST,), (f.SOFT_LEAST,))
MINIMA = Statistic("least", (f.LEAST,), (f.LEAST,))
A_SHARED = Statistic("a_shared", (f.STRENGTH,), (f.PRESENT,))
B_SHARED = Statistic("b_shared", (f.PRESENT,), (f.STRENGTH,))
A_ALONE = Statistic("a_alone", (f.STRENGTH,), (f.ABSENT,))
B_ALONE = Statistic("b_alone", (f.ABSENT,), (f.STRENGTH,))
# The default score is linear in its three products, so they fold into two: (θa − β[a = 0])·b − αa·[b = 0].
FOLDED_SCORE = Statistic("core", (f.FOLDED_SHARED, f.FOLDED_ALONE), (f.STRENGTH, f.ABSENT))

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
    "excess": (f.EXCESS, {MINIMA, A_SHARED, B_SHARED, A_ALONE, B_ALONE}),
}
MODELS = {"contrast": f.CONTRAST, "ratio": f.RATIO}
NO_PLANE = -1


class Plan:
    """All that a backend needs to know about a call, apart from its tensors. `measures` leaves the three uncombined."""

    def __init__(self, options: Options, measures: bool) -> None:
        self.options = options
        self.intersection, for_common = INTERSECTIONS[options.intersection]
        self.difference, for_distinct = DIFFERENCES[options.difference]
        self.model, needed = f.MEASURES if measures else MODELS[options.model], for_common | for_distinct
        if self.model == f.RATIO and not options.signed:
            self.model = f.UNSIGNED_RATIO
        self.folded = self.model == f.CONTRAST and needed == {PRODUCTS, A_ALONE, B_ALONE}
        if self.folded:
            self.model, needed = f.FOLDED, {FOLDED_SCORE}
        self.statistics = tuple(sorted(needed))  # one plane of the sums each
        names = [statistic.name for statistic in self.statistics]
        self.planes = tuple(names.index(name) if name in names else NO_PLANE for name in f.SUMS)
        self.numbers = tuple(getattr(options, name) for name in f.Numbers._field_defaults)
        self.per_feature = any(statistic.per_feature for statistic in self.statistics)
        self.output_axes = (3,) if measures else ()  # in front of the pairs'

    @cached_property
    def key(self) -> str:
        """How a plan crosses into an op."""
        return json.dumps([self.model == f.MEASURES, self.options])

    @cached_property
    def pulls_on_a(self) -> dict[int, Statistic]:
        """By plane, the terms through which a gets a gradient."""
        return self._pulls(self.statistics)

    @cached_property
    def pulls_on_b(self) -> dict[int, Statistic]:
        """The same for b, with b's operands as `own`."""
        return self._pulls(tuple(statistic.mirrored() for statistic in self.statistics))

    def _pulls(self, statistics: tuple[Statistic, ...]) -> dict[int, Statistic]:
        constant, pulls = () if self.options.straight_through else (f.PRESENT, f.ABSENT), {}
        for plane, (name, own, other) in enumerate(statistics):
            if terms := [(kind, partner) for kind, partner in zip(own, other, strict=True) if kind not in constant]:
                pulls[plane] = Statistic(name, *zip(*terms, strict=True))
        return pulls


@lru_cache(maxsize=1024)
def make_plan(measures: bool = False, /, **options: Any) -> Plan:
    """The one place where options are checked."""
    known = (MeasureOptions if measures else ScoreOptions).__annotations__
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected keyword {min(unknown)!r}; the options are {', '.join(known)}")
    return Plan(Options(**options).checked(), measures)


@lru_cache(maxsize=1024)
def plan_of(key: str) -> Plan:
    measures, options = json.loads(key)
    return Plan(Options(*options), measures)
