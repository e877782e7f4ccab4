"""The private ops of release 0.1.0, which a program names if it was decomposed before it was saved."""

from typing import NamedTuple

import torch
from torch import Tensor

from tversky_kernels.core.plan import make_plan
from tversky_kernels.core.softmax import Labels
from tversky_kernels.core.values import Problem, Saved, Scored, TopK
from tversky_kernels.ops import scores as current
from tversky_kernels.ops.best import rank
from tversky_kernels.ops.registry import kernel_op
from tversky_kernels.ops.streamed import row_sums

Objects = NamedTuple("Objects", [("a", Tensor), ("b", Tensor), ("features", Tensor | None)])  # noqa: UP014
Scalars = NamedTuple("Scalars", [("theta", Tensor), ("alpha", Tensor), ("beta", Tensor)])  # noqa: UP014
Sums = NamedTuple("Sums", [("sums", Tensor), ("pa", Tensor | None), ("pb", Tensor | None)])  # noqa: UP014


class Stored(NamedTuple):
    intersection: str
    difference: str
    model: str
    smoothing: float
    scale: float
    straight_through: bool

    def problem(self, objects: Objects, scalars: Scalars, bias: Tensor | None) -> Problem:
        reductions = {"intersection": self.intersection, "difference": self.difference}
        plan = make_plan(True, **reductions) if self.model == "measures" else make_plan(**self._asdict())
        return Problem(*objects, *scalars, bias, plan)


@kernel_op(None)
def scores(
    x: Objects, s: Scalars, bias: Tensor | None, dtype: torch.dtype, keep: bool, stored: Stored, backend: str
) -> Scored:
    return Scored(current.scores(stored.problem(x, s, bias), backend, dtype), Saved())


@kernel_op(None)
def best(x: Objects, k: int, s: Scalars, stored: Stored, backend: str) -> TopK:
    with torch.no_grad():
        return rank(stored.problem(x, s, None), k, None, backend)


@kernel_op(None)
def logit_sums(x: Objects, s: Scalars, bias: Tensor | None, labels: Labels, stored: Stored, backend: str) -> Sums:
    peak, log_total, picked, weighted = row_sums(stored.problem(x, s, bias), labels, backend)
    weighted = weighted if labels.spread is None else weighted + peak * labels.spread.sum()
    return Sums(torch.stack([peak + log_total, picked, weighted]), None, None)
