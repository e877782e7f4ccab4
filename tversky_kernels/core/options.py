"""The options of the score: their names, types, defaults and checks. docs/api.md says what each means."""

from collections.abc import Collection
from numbers import Real
from typing import Literal, NamedTuple, TypedDict, get_args

Intersection = Literal[
    "product", "min", "max", "mean", "gmean", "softmin", "pooled_min", "pooled_max", "pooled_gmean", "pooled_softmin"
]
Difference = Literal["ignorematch", "subtractmatch", "pooled_subtractmatch", "excess"]
Model = Literal["contrast", "ratio"]


class MeasureOptions(TypedDict, total=False):
    intersection: Intersection
    difference: Difference
    normalize: bool
    straight_through: bool


class ScoreOptions(MeasureOptions, total=False):
    model: Model
    smoothing: float
    scale: float
    signed: bool


class Options(NamedTuple):
    intersection: Intersection = "product"
    difference: Difference = "ignorematch"
    normalize: bool = False
    straight_through: bool = False
    model: Model = "contrast"
    smoothing: float = 0.0
    scale: float = 1.0
    signed: bool = True  # if not, a ratio uses |θ|, |α| and |β|

    def checked(self) -> "Options":
        """The same options, each as the plain Python type of its default."""
        if str(self.difference) == "substractmatch":
            raise ValueError(
                "difference='substractmatch' means two things in other packages: use 'subtractmatch' to subtract "
                "feature by feature, or 'pooled_subtractmatch' for a model trained with the authors' package"
            )
        for name, value in self._asdict().items():
            kind = Options.__annotations__[name]
            if get_args(kind):
                check_choice(name, value, get_args(kind))
            elif kind is float and not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, which gets no gradient; got {type(value).__name__}")
        return Options._make(type(Options._field_defaults[name])(value) for name, value in self._asdict().items())


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
