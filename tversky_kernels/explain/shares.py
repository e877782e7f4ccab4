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
    The shares of a gap between two outputs sum, with `bias`, to that gap in either model.
    """

    common: Tensor  # [..., K], as are the next two
    a_only: Tensor
    b_only: Tensor
    model: Model
    scale: float
    smoothing: float
    bias: Tensor | float = 0.0
    prototype: Tensor | None = None  # [...]: which of a projection's outputs this explains
    versus: Tensor | None = None  # [...]: the output that is subtracted from it

    def __getitem__(self, row: int) -> "Shares":
        """The shares of one row of a batch."""
        if self.common.dim() == 1:
            raise IndexError("these shares are of one score; index `common`, `a_only` or `b_only` for a feature")
        rows: dict[str, Any] = {name: value[row] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **rows)

    @property
    def additive(self) -> bool:
        """Whether the shares and the bias sum to `output`."""
        return self.model == "contrast" or self.versus is not None

    @property
    def total(self) -> Tensor:
        """Each feature's whole share of the contrast score, of the ratio's denominator, or of the gap."""
        return self.common + self.a_only + self.b_only

    @property
    def output(self) -> Tensor:
        """The layer's output, or the gap between two, put back together from the shares."""
        if self.additive:
            return self.total.sum(-1) + self.bias
        sums = self.common.sum(-1), self.a_only.sum(-1), self.b_only.sum(-1)
        return self.scale * formulas.score(sums, formulas.RATIO, formulas.Numbers(1, 1, 1, self.smoothing)) + self.bias


@torch.no_grad()
def pair(layer: TverskyLayer, a: Tensor, b: Tensor) -> Shares:
    """The shares of the layer's score of each row of a [..., d] with the same row of b. Leading axes broadcast."""
    return _shares(layer, a, b, layer.scale)


def _shares(layer: TverskyLayer, a: Tensor, b: Tensor, scale: float) -> Shares:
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
    factors = (scale, -scale, -scale) if layer.model == "contrast" else (1.0, 1.0, 1.0)
    common, a_only, b_only = (
        (term * scalar * factor).view(a.shape)
        for term, scalar, factor in zip(terms, layer.scalars(), factors, strict=True)
    )
    return Shares(common, a_only, b_only, layer.model, scale, layer.smoothing)


def against_prototype(
    layer: TverskyLayer,
    x: Tensor,
    prototypes: Tensor,
    *,
    prototype: int | Tensor,
    versus: int | Tensor | None,
    scale: float,
    bias: Tensor | None = None,
) -> Shares:
    """`pair` with the chosen rows of prototypes, less that with the rows `versus`. No other row is projected."""

    def shares_of(index: Tensor) -> Shares:
        shares = _shares(layer, x, prototypes[index], scale)
        index = index.expand(shares.common.shape[:-1])
        return replace(shares, prototype=index, bias=0.0 if bias is None else bias[index].detach().clone())

    chosen = _checked_index("prototype", prototype, prototypes)
    if versus is None:
        return shares_of(chosen)
    rival = _checked_index("versus", versus, prototypes)
    return _gap(*map(shares_of, _broadcast(chosen, rival)))


def _checked_index(name: str, value: int | Tensor, prototypes: Tensor) -> Tensor:
    index = torch.as_tensor(value, device=prototypes.device)
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an index, or an int32 or int64 tensor of them; got {index.dtype}")
    outside = index[(index < 0) | (index >= len(prototypes))]
    if len(outside):
        raise IndexError(f"{name} must be from 0 to {len(prototypes) - 1}; got {outside[0].item()}")
    return index


def _broadcast(chosen: Tensor, rival: Tensor) -> tuple[Tensor, ...]:
    try:
        return torch.broadcast_tensors(chosen, rival)
    except RuntimeError:
        raise ValueError(f"prototype {list(chosen.shape)} and versus {list(rival.shape)} must broadcast") from None


def _gap(first: Shares, second: Shares) -> Shares:
    common, a_only, b_only = first.common - second.common, first.a_only - second.a_only, first.b_only - second.b_only
    if first.model == "ratio":
        # With N a numerator, D its denominator and U = D − N, N₁/D₁ − N₂/D₂ = (mean(U)·ΔN − mean(N)·ΔU) / (D₁·D₂).
        n1, n2 = (shares.common.sum(-1, keepdim=True) for shares in (first, second))
        u1, u2 = (
            (shares.a_only + shares.b_only).sum(-1, keepdim=True) + shares.smoothing for shares in (first, second)
        )
        over_d1, over_d2 = (torch.where(d == 0, 0, 1 / d) for d in (n1 + u1, n2 + u2))
        for_alike, for_unlike = (first.scale * both / 2 * over_d1 * over_d2 for both in (u1 + u2, -(n1 + n2)))
        # A ratio with no denominator is 0, so the gap is the other one's numerator alone.
        numerators = first.scale * (first.common * over_d1 - second.common * over_d2)
        common = torch.where((over_d1 == 0) | (over_d2 == 0), numerators, common * for_alike)
        a_only, b_only = a_only * for_unlike, b_only * for_unlike
    bias = first.bias - second.bias
    return replace(first, common=common, a_only=a_only, b_only=b_only, bias=bias, versus=second.prototype)


@torch.no_grad()
def prediction(
    layer: TverskyProjection, x: Tensor, prototype: int | Tensor | None = None, *, versus: int | Tensor | None = None
) -> Shares:
    """The shares of one output for each row of x [..., d]: that of `prototype`, or by default the highest.

    With `versus`, they are the shares of that output less the output of `versus`.
    """
    if not isinstance(layer, TverskyProjection):
        raise TypeError(f"layer must be a TverskyProjection; got {type(layer).__name__}. For two objects, use `pair`")
    chosen = layer(x).argmax(-1) if prototype is None else prototype
    return against_prototype(
        layer, x, layer.weight, prototype=chosen, versus=versus, scale=layer.scale, bias=layer.bias
    )
