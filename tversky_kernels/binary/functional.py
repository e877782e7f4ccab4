"""Scores, top-k and threshold search. `u` and `v` are `Bits`, or anything that `pack` takes.

`alpha` weighs what only u has and `beta` what only v has. `weights` gives each position a weight in place of 1.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels.backends.binary import COMMON, Comparison, Weighting, measures_of, weighted_measures
from tversky_kernels.binary.packing import pack
from tversky_kernels.binary.running import home_device, run, untraced
from tversky_kernels.core import formulas
from tversky_kernels.core.bits import Bits
from tversky_kernels.core.options import Model, check_choice
from tversky_kernels.core.plan import MODELS
from tversky_kernels.core.torch_private import has_tangents, is_differentiated
from tversky_kernels.core.values import TopK
from tversky_kernels.ops.inputs import Scalar, check_k

# Counts pass through float32, which holds every integer up to this.
MOST_BITS = 1 << 24


class Hits(NamedTuple):
    rows: Tensor
    columns: Tensor
    values: Tensor


@untraced
def similarity(
    u: Any,
    v: Any,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    *,
    model: Model = "contrast",
    weights: Any = None,
) -> Tensor:
    """Float32 scores [N, M] of u [N, positions] against v [M, positions]. A side that is one vector drops its axis."""
    u, v, weighting, weights = _checked(u, v, (theta, alpha, beta), model, weights)
    shape = u.shape[:-1] + v.shape[:-1]
    u, v = u.as_rows(), v.as_rows()
    if 0 in shape:
        return u.words.new_empty(shape, dtype=torch.float32)
    tensors = weights, *(s for s in (theta, alpha, beta) if isinstance(s, Tensor))
    if not is_differentiated(*tensors) and not has_tangents(*tensors):
        return run(u.device, lambda engine: engine.similarity(Comparison(u, v, weighting, weights))).view(shape)
    if weights is None:
        measured = measures_of(run(u.device, lambda engine: engine.similarity(Comparison(u, v, COMMON))).double(), u, v)
    else:
        measured = weighted_measures(u, v, weights, F.linear)
    theta, alpha, beta = (s.reshape(()) if isinstance(s, Tensor) else s for s in (theta, alpha, beta))
    return formulas.score(measured, weighting.model, formulas.Numbers(theta, alpha, beta)).float().view(shape)


@untraced
@torch.no_grad()
def topk(
    u: Any,
    v: Any,
    k: int,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    *,
    model: Model = "contrast",
    weights: Any = None,
) -> TopK:
    """The k best vectors of v for each vector of u, best first and ties to the lower index."""
    u, v, weighting, weights = _checked(u, v, (theta, alpha, beta), model, weights)
    shape, v = (*u.shape[:-1], k), _table("v", v)
    check_k(k, len(v))
    if 0 in shape:
        return TopK(u.words.new_empty(shape, dtype=torch.float32), u.words.new_empty(shape))
    values, indices = run(u.device, lambda engine: engine.topk(Comparison(u.as_rows(), v, weighting, weights), k))
    return TopK(values.reshape(shape), indices.reshape(shape))


@untraced
@torch.no_grad()
def search(
    u: Any,
    v: Any,
    threshold: float,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    *,
    model: Model = "contrast",
    weights: Any = None,
) -> Hits:
    """Every pair that scores `threshold` or more, by row and then column. A single vector is row 0.

    Both are compared as float32, so 4/5 meets 0.8, and a returned score finds its own pair.
    """
    u, v, weighting, weights = _checked(u, v, (theta, alpha, beta), model, weights)
    u, v, threshold = _table("u", u), _table("v", v), float(threshold)
    if math.isnan(threshold):
        raise ValueError("threshold must be a number; got nan")
    if len(u) == 0 or len(v) == 0:
        return Hits(u.words.new_empty(0), u.words.new_empty(0), u.words.new_empty(0, dtype=torch.float32))
    least = torch.tensor(threshold, dtype=torch.float32, device="cpu").item()
    pairs, values = run(u.device, lambda engine: engine.search(Comparison(u, v, weighting, weights), least))
    pairs, order = pairs.sort()
    return Hits(pairs // len(v), pairs % len(v), values[order])


def _table(name: str, bits: Bits) -> Bits:
    if len(bits.shape) > 2:
        raise ValueError(f"{name} must be one vector or [vectors, positions]; got {list(bits.shape)}")
    return bits.as_rows()


def _checked(u: Any, v: Any, scalars: tuple[Scalar, ...], model: str, weights: Any) -> Comparison:
    check_choice("model", model, MODELS)
    theta, alpha, beta = map(_number, ("theta", "alpha", "beta"), scalars)
    # Lists and arrays have no device of their own, so they follow the other side.
    device = next((x.device for x in (v, u) if isinstance(x, (Bits, Tensor))), None) or home_device()
    u, v = (pack(x) if isinstance(x, (Bits, Tensor)) else pack(x).to(device) for x in (u, v))
    if u.n_bits != v.n_bits:
        raise ValueError(f"u has {u.n_bits} positions, but v has {v.n_bits}")
    if u.n_bits > MOST_BITS:
        raise ValueError(f"vectors can have at most {MOST_BITS} positions; got {u.n_bits}")
    if u.device != v.device:
        raise ValueError(f"u is on {u.device}, but v is on {v.device}")
    return Comparison(
        u, v, Weighting(theta, alpha, beta, MODELS[model]), None if weights is None else _weights(weights, u)
    )


def _number(name: str, value: Scalar) -> float:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must have one element; got shape {list(value.shape)}")
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite; got {number}")
    return number


def _weights(given: Any, u: Bits) -> Tensor:
    weights = given if isinstance(given, Tensor) else torch.from_numpy(np.array(given, np.float64))
    if weights.shape != (u.n_bits,):
        raise ValueError(f"weights must be [{u.n_bits}], one for each position; got {list(weights.shape)}")
    weights = weights.to(u.device, torch.float64).contiguous()
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError("weights must be finite and not negative")
    return weights
