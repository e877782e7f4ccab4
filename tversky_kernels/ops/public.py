"""The differentiable operators `torch.ops.tversky_kernels.*`. They check shapes, and follow autocast."""

from typing import Any

import torch
from torch import Tensor

from tversky_kernels.backends import AUTO
from tversky_kernels.inputs import as_matrices, as_objects, check_k, check_per_class, check_scalars
from tversky_kernels.ops import projection
from tversky_kernels.ops.best import best
from tversky_kernels.ops.library import SCALARS, public_op
from tversky_kernels.ops.scores import scores
from tversky_kernels.plan import check_options, make_plan

OBJECTS = "Tensor a, Tensor b, Tensor? features"
REDUCTIONS = 'str intersection="product", str difference="ignorematch"'
OPTIONS = f'{REDUCTIONS}, str model="contrast", bool normalize=False, float smoothing=0.0, float scale=1.0'
BACKEND = 'str backend="auto"'


@public_op(
    f"similarity({OBJECTS}, {SCALARS}, Tensor? bias=None, *, {OPTIONS}, bool straight_through=False, {BACKEND})"
    " -> Tensor"
)
def similarity(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    bias: Tensor | None = None,
    *,
    intersection: str = "product",
    difference: str = "ignorematch",
    model: str = "contrast",
    normalize: bool = False,
    smoothing: float = 0.0,
    scale: float = 1.0,
    straight_through: bool = False,
    backend: str = AUTO,
) -> Tensor:
    check_options(intersection, difference, model)
    a, b, features = as_objects(features, normalize, a=a, b=b)
    check_scalars((theta, alpha, beta), a.device)
    a, b, shape = as_matrices(a, b)
    check_per_class("bias", bias, shape[-1], a.device)
    if bias is not None and (bias.dtype == torch.float64) != (a.dtype == torch.float64):
        bias = bias.to(a.dtype)
    plan = make_plan(intersection, difference, model, smoothing, scale, straight_through)
    out = scores(a, b, features, (theta, alpha, beta), bias, plan, backend, a.dtype)
    return out if out.dim() == len(shape) else out.view(shape)


@public_op(f"paired_similarity({OBJECTS}, {SCALARS}, *, {OPTIONS}, bool straight_through=False, {BACKEND}) -> Tensor")
def paired_similarity(
    a: Tensor, b: Tensor, features: Tensor | None, *scalars: Tensor, normalize: bool = False, **options: Any
) -> Tensor:
    a, b, features = as_objects(features, normalize, a=a, b=b)
    if a.shape != b.shape:
        # Project first, so that an object which is broadcast is projected once.
        a, b = (projection.project(x, features, options.get("backend", AUTO)) for x in (a, b))
        features = None
        try:
            a, b = torch.broadcast_tensors(a, b)
        except RuntimeError:
            raise ValueError(
                f"the rows of a, {list(a.shape[:-1])}, and b, {list(b.shape[:-1])}, must broadcast"
            ) from None
    rows = -1, 1, a.shape[-1]
    return similarity(a.reshape(rows), b.reshape(rows), features, *scalars, **options).view(a.shape[:-1])


@public_op(
    f"measures({OBJECTS}, *, {REDUCTIONS}, bool normalize=False, bool straight_through=False, {BACKEND}) -> Tensor"
)
def measures(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    *,
    intersection: str = "product",
    difference: str = "ignorematch",
    normalize: bool = False,
    straight_through: bool = False,
    backend: str = AUTO,
) -> Tensor:
    """common, a_only and b_only, stacked."""
    check_options(intersection, difference)
    a, b, features = as_objects(features, normalize, a=a, b=b)
    a, b, shape = as_matrices(a, b)
    plan, unused = make_plan(intersection, difference, "measures", 0.0, 1.0, straight_through), a.new_zeros(())
    return scores(a, b, features, (unused, unused, unused), None, plan, backend, a.dtype).view(3, *shape)


@public_op(f"project(Tensor x, Tensor? features, *, bool normalize=False, {BACKEND}) -> Tensor")
def project(x: Tensor, features: Tensor | None, *, normalize: bool = False, backend: str = AUTO) -> Tensor:
    x, features = as_objects(features, normalize, x=x)
    return x.clone() if features is None else projection.project(x, features, backend)


@public_op(f"salience(Tensor x, Tensor? features, *, {BACKEND}) -> Tensor")
def salience(x: Tensor, features: Tensor | None, *, backend: str = AUTO) -> Tensor:
    x, features = as_objects(features, False, x=x)
    return projection.project(x, features, backend).relu().sum(-1, dtype=x.dtype)


@public_op(f"topk({OBJECTS}, SymInt k, {SCALARS}, *, {OPTIONS}, {BACKEND}) -> (Tensor, Tensor)")
def topk(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    k: int,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    *,
    intersection: str = "product",
    difference: str = "ignorematch",
    model: str = "contrast",
    normalize: bool = False,
    smoothing: float = 0.0,
    scale: float = 1.0,
    backend: str = AUTO,
) -> tuple[Tensor, Tensor]:
    check_options(intersection, difference, model)
    with torch.no_grad():
        a, b, features = as_objects(features, normalize, a=a, b=b)
        check_scalars((theta, alpha, beta), a.device)
        a, b, shape = as_matrices(a, b)
        check_k(k, shape[-1])
        rest = features, k, theta, alpha, beta, intersection, difference, model, smoothing, scale, False, backend
        values, indices = best(a, b, *rest)
    if values.dim() == len(shape):
        return values, indices
    return values.view(*shape[:-1], k), indices.view(*shape[:-1], k)
