"""Scores and searches. `u` and `v` are `Bits`, or anything that `pack` takes.

`alpha` weighs what only u has and `beta` what only v has. `weights` gives each position a weight in place of 1.
"""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels.backends.binary import (
    COMMON,
    Comparison,
    Found,
    Wanted,
    measures_of,
    narrowed,
    pair_keys,
    weighted_measures,
)
from tversky_kernels.binary.hits import Hits
from tversky_kernels.binary.inputs import BinaryModel, as_comparison, as_least, as_table, as_where, scalars_of
from tversky_kernels.binary.running import run, untraced
from tversky_kernels.core import formulas
from tversky_kernels.core.torch_private import has_tangents, is_differentiated
from tversky_kernels.core.values import TopK
from tversky_kernels.ops.inputs import Scalar, check_k


@untraced
def similarity(
    u: Any,
    v: Any,
    *misplaced: Any,
    model: BinaryModel = "contrast",
    theta: Scalar | None = None,
    alpha: Scalar | None = None,
    beta: Scalar | None = None,
    weights: Any = None,
) -> Tensor:
    """Float32 scores [N, M] of u [N, positions] against v [M, positions]. A side that is one vector drops its axis."""
    scalars = scalars_of(misplaced, model, theta, alpha, beta)
    whole = as_comparison(u, v, model, scalars, weights)
    shape = whole.u.shape[:-1] + whole.v.shape[:-1]
    whole = whole._replace(u=whole.u.as_rows(), v=whole.v.as_rows())
    if 0 in shape:
        return whole.u.counts.new_empty(shape, dtype=torch.float32)
    tensors = whole.weights, *(s for s in scalars if isinstance(s, Tensor))
    if not is_differentiated(*tensors) and not has_tangents(*tensors):
        return run(whole.u.device, lambda engine: engine.similarity(whole)).view(shape)
    if whole.weights is None:
        common = run(whole.u.device, lambda engine: engine.similarity(whole._replace(weighting=COMMON)))
        measured = measures_of(common.double(), whole.u, whole.v)
    else:
        measured = weighted_measures(narrowed(whole), F.linear)
    numbers = formulas.Numbers(*(s.reshape(()) if isinstance(s, Tensor) else s for s in scalars))
    return formulas.score(measured, whole.weighting.model, numbers).float().view(shape)


@untraced
def topk(
    u: Any,
    v: Any,
    k: int,
    *misplaced: Any,
    model: BinaryModel | None = None,
    theta: Scalar | None = None,
    alpha: Scalar | None = None,
    beta: Scalar | None = None,
    weights: Any = None,
    threshold: float | None = None,
    where: Any = None,
) -> TopK:
    """The k best vectors of v for each vector of u, best first and ties to the lower index.

    Only targets count that reach `threshold` and are true in `where`, a bool mask [M]. A place that none fills holds
    the index −1 and the value −inf.
    """
    whole = as_comparison(u, v, model, scalars_of(misplaced, model, theta, alpha, beta), _constant(weights))
    shape, whole = (*whole.u.shape[:-1], k), whole._replace(u=whole.u.as_rows(), v=as_table("v", whole.v))
    check_k(k, len(whole.v))
    values, indices = _best(whole, int(k), Wanted(as_least(threshold), as_where(where, whole.v)))
    return TopK(values.reshape(shape), indices.reshape(shape))


@untraced
def search(
    u: Any,
    v: Any,
    threshold: float,
    *misplaced: Any,
    model: BinaryModel | None = None,
    theta: Scalar | None = None,
    alpha: Scalar | None = None,
    beta: Scalar | None = None,
    weights: Any = None,
    where: Any = None,
) -> Hits:
    """Every pair that scores `threshold` or more, among the targets that are true in `where`. One vector is row 0.

    Both are compared as float32, so 4/5 meets 0.8, and a returned score finds its own pair.
    """
    whole = as_comparison(u, v, model, scalars_of(misplaced, model, theta, alpha, beta), _constant(weights))
    whole = whole._replace(u=as_table("u", whole.u), v=as_table("v", whole.v))
    return _in_order(_found(whole, Wanted(as_least(float(threshold)), as_where(where, whole.v))), whole)


@untraced
def neighbors(
    library: Any,
    threshold: float | None = None,
    k: int | None = None,
    *misplaced: Any,
    model: BinaryModel | None = None,
    theta: Scalar | None = None,
    alpha: Scalar | None = None,
    beta: Scalar | None = None,
    weights: Any = None,
) -> Hits:
    """For each vector, the others that reach `threshold`, or its `k` best others, or those that are both."""
    whole = as_comparison(library, library, model, scalars_of(misplaced, model, theta, alpha, beta), _constant(weights))
    table, least = as_table("library", whole.v), as_least(threshold)
    whole = whole._replace(u=table, v=table)
    if k is not None:
        if operator.index(k) < 0:
            raise ValueError(f"k must not be negative; got {k}")
        values, columns = _best(whole, min(int(k) + 1, len(table)), Wanted(least))
        rows = torch.arange(len(table), device=table.device)[:, None]
        others = (columns != rows) & (columns >= 0)
        others &= others.cumsum(1) <= k
        return _in_order(Found(pair_keys(rows, columns)[others], values[others]), whole)
    if threshold is None:
        raise TypeError("neighbors needs a threshold, a k, or both")
    return _in_order(_found(whole, Wanted(least), itself=False), whole)


def _constant(weights: Any) -> Any:
    return weights.detach() if isinstance(weights, Tensor) else weights


def _best(whole: Comparison, k: int, wanted: Wanted) -> TopK:
    n, filled = len(whole.u), k if wanted.where is None else min(k, int(wanted.where.count_nonzero()))
    if n and filled:
        values, indices = run(whole.u.device, lambda engine: engine.topk(whole, filled, wanted))
    else:
        values, indices = (whole.u.counts.new_empty((n, filled), dtype=dtype) for dtype in (torch.float32, torch.int64))
    if wanted.least > -math.inf:
        vacant = ~(values >= wanted.least)
        values, indices = values.masked_fill(vacant, -math.inf), indices.masked_fill(vacant, -1)
    if filled < k:
        values, indices = F.pad(values, (0, k - filled), value=-math.inf), F.pad(indices, (0, k - filled), value=-1)
    return TopK(values, indices)


def _found(whole: Comparison, wanted: Wanted, itself: bool = True) -> Found:
    """`itself` keeps the pairs whose row is their column."""
    if not (len(whole.u) and len(whole.v) and (wanted.where is None or wanted.where.any())):
        return Found(*(whole.u.counts.new_empty(0, dtype=dtype) for dtype in (torch.int64, torch.float32)))
    once = whole.u is whole.v and whole.weighting.alpha == whole.weighting.beta and wanted.where is None
    found = run(whole.u.device, lambda engine: engine.search(whole, wanted._replace(once=once)))
    if itself and not once:
        return found
    apart = (found.rows != found.columns).nonzero().flatten()
    others = Found(found.pairs[apart], found.values[apart])
    if not once:
        return others
    mirrored = Found(pair_keys(others.columns, others.rows), others.values)
    return Found(*map(torch.cat, zip(found if itself else others, mirrored, strict=True)))


def _in_order(found: Found, whole: Comparison) -> Hits:
    shape = len(whole.u), len(whole.v)
    return Hits(*run(whole.u.device, lambda engine: engine.in_order(found, *shape)), shape)
