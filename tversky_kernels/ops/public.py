"""The differentiable operators `torch.ops.tversky_kernels.*`. They check their input, and follow autocast."""

from typing import Unpack

import torch
from torch import Tensor

from tversky_kernels.backends import AUTO
from tversky_kernels.core.options import MeasureOptions, ScoreOptions
from tversky_kernels.core.plan import make_plan
from tversky_kernels.core.values import TopK
from tversky_kernels.ops import projection
from tversky_kernels.ops.best import rank
from tversky_kernels.ops.inputs import as_objects, as_problem, check_k
from tversky_kernels.ops.registry import public_op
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
    a, b, features = as_objects(features, options.pop("normalize", False), a=a, b=b)
    if a.dim() != b.dim() or a.shape != b.shape:
        # Project first, so that an object which is broadcast is projected once.
        a, b, features = projection.project(a, features, backend), projection.project(b, features, backend), None
        try:
            a, b = torch.broadcast_tensors(a, b)
        except RuntimeError:
            shapes = f"the rows of a, {list(a.shape[:-1])}, and b, {list(b.shape[:-1])}"
            raise ValueError(f"{shapes}, must broadcast") from None
    rows = -1, 1, a.shape[-1]
    out = similarity(a.reshape(rows), b.reshape(rows), features, theta, alpha, beta, backend=backend, **options)
    return out.view(a.shape[:-1])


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
    *,
    backend: str = AUTO,
    **options: Unpack[ScoreOptions],
) -> TopK:
    with torch.no_grad():
        problem = as_problem(a, b, features, theta, alpha, beta, None, make_plan(**options))
        check_k(k, b.shape[-2])
        found = rank(problem, k, backend)
    return found if found.values.dim() == a.dim() else TopK._make(x.view(*a.shape[:-1], k) for x in found)
