"""Each feature's share of a score."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tversky_kernels import functional
from tversky_kernels.core import formulas
from tversky_kernels.core.options import Model
from tversky_kernels.core.values import accumulator
from tversky_kernels.layers import TverskyLayer, TverskyProjection


@dataclass(frozen=True, eq=False)
class Shares:
    """What each feature adds to a score, as common to both objects, only in the first, or only in the second.

    In the contrast model the shares carry their signs and the scale, and with `bias` they sum to the output.
    In the ratio model `common` sums to the numerator, and all three with `smoothing` to the denominator.
    """

    common: Tensor  # [..., K], as are the next two
    a_only: Tensor
    b_only: Tensor
    model: Model
    scale: float
    smoothing: float
    bias: Tensor | float = 0.0
    prototype: Tensor | None = None  # [...]: which of a projection's outputs this explains

    def __getitem__(self, row: int) -> "Shares":
        """The shares of one row of a batch."""
        if self.common.dim() == 1:
            raise IndexError("these shares are of one score; index `common`, `a_only` or `b_only` for a feature")
        rows: dict[str, Any] = {name: value[row] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **rows)

    @property
    def total(self) -> Tensor:
        """Each feature's whole share of the contrast score, or of the ratio's denominator."""
        return self.common + self.a_only + self.b_only

    @property
    def output(self) -> Tensor:
        """The layer's output, put back together from the shares."""
        if self.model == "contrast":
            return self.total.sum(-1) + self.bias
        sums = self.common.sum(-1), self.a_only.sum(-1), self.b_only.sum(-1)
        return self.scale * formulas.score(sums, formulas.RATIO, formulas.Numbers(1, 1, 1, self.smoothing)) + self.bias


@torch.no_grad()
def pair(layer: TverskyLayer, a: Tensor, b: Tensor) -> Shares:
    """The shares of the layer's score of each row of a [..., d] with the same row of b. Leading axes broadcast."""
    for name, reduction in (("intersection", layer.intersection), ("difference", layer.difference)):
        if reduction.startswith("pooled_"):
            raise ValueError(
                f"{name}={reduction!r} reduces after summing over features, so a feature has no share of its own. "
                "tk.measures gives the three totals"
            )
    a, b = layer.projections(a), layer.projections(b)
    try:
        a, b = torch.broadcast_tensors(a, b)
    except RuntimeError:
        raise ValueError(f"leading axes {list(a.shape[:-1])} and {list(b.shape[:-1])} must broadcast") from None

    # A measure is a sum over features, so a feature's term is the measure of two objects that have only that one.
    dtype = accumulator(a.dtype)
    alone = a.to(dtype).reshape(-1, 1, 1), b.to(dtype).reshape(-1, 1, 1)
    with torch.autocast(a.device.type, enabled=False):
        terms = functional.measures(*alone, None, intersection=layer.intersection, difference=layer.difference)
    factors = (layer.scale, -layer.scale, -layer.scale) if layer.model == "contrast" else (1.0, 1.0, 1.0)
    common, a_only, b_only = (
        (term * scalar * factor).view(a.shape)
        for term, scalar, factor in zip(terms, layer.scalars(), factors, strict=True)
    )
    return Shares(common, a_only, b_only, layer.model, layer.scale, layer.smoothing)


def against_prototype(layer: TverskyLayer, x: Tensor, prototypes: Tensor, prototype: int | Tensor) -> Shares:
    """`pair` with the chosen rows of prototypes. No other row is projected."""
    index = torch.as_tensor(prototype, device=prototypes.device)
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"prototype must be an index, or an int32 or int64 tensor of them; got {index.dtype}")
    outside = index[(index < 0) | (index >= len(prototypes))]
    if len(outside):
        raise IndexError(f"prototype must be from 0 to {len(prototypes) - 1}; got {outside[0].item()}")
    shares = pair(layer, x, prototypes[index])
    return replace(shares, prototype=index.expand(shares.common.shape[:-1]))


@torch.no_grad()
def prediction(layer: TverskyProjection, x: Tensor, prototype: int | Tensor | None = None) -> Shares:
    """The shares of one output for each row of x [..., d]: that of `prototype`, or by default the highest."""
    if not isinstance(layer, TverskyProjection):
        raise TypeError(f"layer must be a TverskyProjection; got {type(layer).__name__}. For two objects, use `pair`")
    shares = against_prototype(layer, x, layer.weight, layer(x).argmax(-1) if prototype is None else prototype)
    return shares if layer.bias is None else replace(shares, bias=layer.bias[shares.prototype].detach().clone())
