"""Checking the arguments of the binary functions."""

import ctypes
import math
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import MOST_VECTORS, Comparison, Weighting
from tversky_kernels.binary.packing import pack
from tversky_kernels.binary.running import home_device
from tversky_kernels.binary.sets import from_indices
from tversky_kernels.core.bits import Bits, SparseBits
from tversky_kernels.core.options import check_choice
from tversky_kernels.core.plan import MODELS
from tversky_kernels.ops.inputs import Scalar, check_where

BinaryModel = Literal["tanimoto", "dice", "ratio", "contrast"]
NAMED_RATIOS = {"tanimoto": (1.0, 1.0, 1.0), "dice": (1.0, 0.5, 0.5)}
DEFAULTS = {"theta": 1.0, "alpha": 0.5, "beta": 0.5}
# Counts pass through float32, which holds every integer up to this.
MOST_BITS = 1 << 24


def scalars_of(misplaced: tuple[Any, ...], model: str | None, *given: Scalar | None) -> tuple[Scalar, ...]:
    """θ, α and β."""
    if misplaced:
        raise TypeError(
            "the scalars are keywords, since other tools take them in another order: write theta=, alpha= and beta=, "
            'with model="ratio" for the Tversky index'
        )
    if model is None:
        raise TypeError(
            'a search must name its model: model="tanimoto", model="dice", model="ratio" for the Tversky index with '
            'your alpha and beta, or model="contrast" for θ·common − α·a_only − β·b_only'
        )
    check_choice("model", model, get_args(BinaryModel))
    if model not in NAMED_RATIOS:
        return tuple(default if s is None else s for s, default in zip(given, DEFAULTS.values(), strict=True))
    if any(s is not None for s in given):
        raise TypeError(f'model="{model}" fixes theta, alpha and beta: to set them, write model="ratio"')
    return NAMED_RATIOS[model]


def as_comparison(u: Any, v: Any, model: Any, scalars: tuple[Scalar, ...], weights: Any) -> Comparison:
    theta, alpha, beta = map(_number, DEFAULTS, scalars)
    u, v = _sides(u, v)
    if u.n_bits != v.n_bits:
        raise ValueError(f"u has {u.n_bits} positions, but v has {v.n_bits}")
    if u.device != v.device:
        raise ValueError(f"u is on {u.device}, but v is on {v.device}")
    u = u.sparse() if isinstance(v, SparseBits) else u.dense()
    if u.n_bits > MOST_BITS and not isinstance(v, SparseBits):
        raise ValueError(f"packed vectors have at most {MOST_BITS} positions; got {u.n_bits}. Use from_indices")
    weighting = Weighting(theta, alpha, beta, MODELS["ratio" if model in NAMED_RATIOS else model])
    return Comparison(u, v, weighting, None if weights is None else _weights(weights, u))


def _sides(u: Any, v: Any) -> tuple[Bits, Bits]:
    """Lists and arrays have no device of their own, and an empty list no length, so they follow the other side."""
    if isinstance(u, Bits) and isinstance(v, Bits):
        return u, v
    device = next((x.device for x in (v, u) if isinstance(x, (Bits, Tensor))), None) or home_device()

    def packed(x: Any) -> Bits | None:
        if isinstance(x, (Bits, Tensor)):
            return pack(x)
        is_empty = getattr(x, "shape", None) == (0,) or (isinstance(x, (list, tuple)) and not x)
        return None if is_empty else pack(x).to(device)

    first = packed(u)
    second = first if v is u else packed(v)
    if first is not None and second is not None:
        return first, second
    none = from_indices([], next((x.n_bits for x in (first, second) if x is not None), 1)).to(device)
    return none if first is None else first, none if second is None else second


def as_table(name: str, bits: Bits) -> Bits:
    if bits.counts.dim() > 1:
        raise ValueError(f"{name} must be one vector or [vectors, positions]; got {list(bits.shape)}")
    if bits.counts.numel() > MOST_VECTORS:
        raise ValueError(f"a search takes at most {MOST_VECTORS} vectors; {name} has {len(bits)}")
    return bits.as_rows()


def as_least(threshold: float | None) -> float:
    """The threshold, rounded to float32."""
    if threshold is None:
        return -math.inf
    if math.isnan(threshold := float(threshold)):
        raise ValueError("threshold must be a number; got nan")
    return ctypes.c_float(threshold).value


def as_where(where: Any, targets: Bits) -> Tensor | None:
    if where is None:
        return None
    where = (where if isinstance(where, Tensor) else torch.from_numpy(np.array(where))).to(targets.device)
    check_where(where, len(targets), targets.device)
    return where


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
