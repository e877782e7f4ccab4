"""The differentiable operators `torch.ops.tversky_kernels.*`. They check their input, and follow autocast."""

from math import prod
from typing import Unpack

import torch
from torch import Tensor

from tversky_kernels.backends.choice import AUTO, PLAIN
from tversky_kernels.core.options import MeasureOptions, ScoreOptions
from tversky_kernels.core.plan import make_plan
from tversky_kernels.core.values import TopK
from tversky_kernels.ops import projection
from tversky_kernels.ops.best import plain_rank, rank
from tversky_kernels.ops.inputs import as_objects, as_problem, check_k, check_where
from tversky_kernels.ops.registry import public_op
from tversky_kernels.ops.routes import is_making_onnx
from tversky_kernels.ops.scores import scores


@public_op
def similarity(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    bias: Tensor | None = None,
    *,
    backend: str = AUTO,
    **options: Unpack[ScoreOptions],
) -> Tensor:
    problem = as_problem(a, b, features, theta, alpha, beta, bias, make_plan(**options))
    out = scores(problem, backend, problem.a.dtype)
    return out if out.dim() == a.dim() else out.view(*a.shape[:-1], b.shape[-2])


@public_op
def paired_similarity(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    *,
    backend: str = AUTO,
    **options: Unpack[ScoreOptions],
) -> Tensor:
    if min(a.dim(), b.dim()) == 0:
        as_objects(features, False, a=a, b=b)  # which names the fault
    if a.dim() == b.dim() and a.shape == b.shape:
        rows = prod(a.shape[:-1]), 1, a.shape[-1]
        out = similarity(a.reshape(rows), b.reshape(rows), features, theta, alpha, beta, backend=backend, **options)
        return out.view(a.shape[:-1])
    # Axes along which only one side varies are that side's rows, so nothing is repeated in memory.
    given, axes = (list(a.shape[:-1]), list(b.shape[:-1])), max(a.dim(), b.dim()) - 1
    a, b = (x.reshape(*[1] * (axes + 1 - x.dim()), *x.shape) for x in (a, b))
    of_a = [axis for axis in range(axes) if b.shape[axis] == 1]
    of_b = [axis for axis in range(axes) if a.shape[axis] == 1 and axis not in of_a]
    of_both = [axis for axis in range(axes) if axis not in of_a + of_b]
    if any(a.shape[axis] != b.shape[axis] for axis in of_both):
        raise ValueError(f"the rows of a, {given[0]}, and b, {given[1]}, must broadcast")
    order = of_both + of_a + of_b
    sizes = [(b if axis in of_b else a).shape[axis] for axis in order]
    batch = [prod(sizes[: len(of_both)])] if of_both else []
    a, b = (
        x.permute(*order, axes).reshape(*batch, prod(x.shape[axis] for axis in own), x.shape[-1])
        for x, own in ((a, of_a), (b, of_b))
    )
    out = similarity(a, b, features, theta, alpha, beta, backend=backend, **options)
    return out.view(sizes).permute([order.index(axis) for axis in range(axes)]).contiguous()


@public_op
def measures(
    a: Tensor, b: Tensor, features: Tensor | None, *, backend: str = AUTO, **options: Unpack[MeasureOptions]
) -> Tensor:
    """common, a_only and b_only, stacked."""
    unused = a.new_zeros((), dtype=torch.float32)
    problem = as_problem(a, b, features, unused, unused, unused, None, make_plan(True, **options))
    return scores(problem, backend, problem.a.dtype).view(3, *a.shape[:-1], b.shape[-2])


@public_op
def project(x: Tensor, features: Tensor | None, *, normalize: bool = False, backend: str = AUTO) -> Tensor:
    x, features = as_objects(features, normalize, x=x)
    return x.clone() if features is None else projection.project(x, features, backend)


@public_op
def salience(x: Tensor, features: Tensor | None, *, backend: str = AUTO) -> Tensor:
    x, features = as_objects(features, False, x=x)
    return projection.project(x, features, backend).relu().sum(-1, dtype=x.dtype)


@public_op
def topk(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    k: int,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    where: Tensor | None = None,
    *,
    backend: str = AUTO,
    **options: Unpack[ScoreOptions],
) -> TopK:
    with torch.no_grad():
        problem = as_problem(a, b, features, theta, alpha, beta, None, make_plan(**options))
        check_k(k, b.shape[-2])
        check_where(where, b.shape[-2], a.device)
        plainly = backend == PLAIN or is_making_onnx()
        found = plain_rank(problem, k, where) if plainly else rank(problem, k, where, backend)
    return found if found.values.dim() == a.dim() else TopK._make(x.view(*a.shape[:-1], k) for x in found)
