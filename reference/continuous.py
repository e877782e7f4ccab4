"""The continuous model of Doumbouya, Jurafsky and Manning (arXiv 2506.11035), by broadcasting over features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Scalar = float | Tensor


@dataclass
class Pair:
    """Two objects' feature strengths, and their 0/1 memberships. Features lie along the last axis."""

    a: Tensor
    b: Tensor
    in_a: Tensor
    in_b: Tensor

    def mirrored(self) -> "Pair":
        return Pair(self.b, self.a, self.in_b, self.in_a)

    def over_shared(self, term: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        shared = ~((self.a == 0) | (self.b == 0))
        # Ones stand in for the other features, so that a square root has a finite slope there.
        terms = term(torch.where(shared, self.a, 1), torch.where(shared, self.b, 1))
        return (terms * shared).sum(-1)

    @property
    def gate(self) -> Tensor:
        """Zero. It carries the straight-through gradient of U = Σ a·[b > 0] to b."""
        return (self.a * (self.in_b - self.in_b.detach())).sum(-1)

    @property
    def u(self) -> Tensor:
        return self.over_shared(lambda a, b: a) + self.gate

    @property
    def v(self) -> Tensor:
        return self.mirrored().u


def softmin(a: Tensor, b: Tensor) -> Tensor:
    return a * torch.sigmoid(b - a) + b * torch.sigmoid(a - b)


def root(x: Tensor) -> Tensor:
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


def ignorematch(p: Pair) -> Tensor:
    return (p.a * (1 - p.in_b)).sum(-1)


INTERSECTIONS: dict[str, Callable[[Pair], Tensor]] = {
    "product": lambda p: p.over_shared(torch.mul),
    "min": lambda p: p.over_shared(torch.minimum),
    "max": lambda p: p.over_shared(torch.maximum) + p.gate + p.mirrored().gate,
    "mean": lambda p: (p.u + p.v) / 2,
    "gmean": lambda p: p.over_shared(lambda a, b: (a * b).sqrt()),
    "softmin": lambda p: p.over_shared(softmin),
    "pooled_min": lambda p: torch.minimum(p.u, p.v),
    "pooled_max": lambda p: torch.maximum(p.u, p.v),
    "pooled_gmean": lambda p: root(p.u * p.v),
    "pooled_softmin": lambda p: -torch.logaddexp(-p.u, -p.v),
}

DIFFERENCES: dict[str, Callable[[Pair], Tensor]] = {
    "ignorematch": ignorematch,
    "subtractmatch": lambda p: p.over_shared(lambda a, b: a - torch.minimum(a, b)) + p.gate,
    "pooled_subtractmatch": lambda p: ignorematch(p) + torch.relu(p.u - p.v),
    "excess": lambda p: (p.a - torch.minimum(p.a, p.b)).sum(-1),
}

MODELS = ("contrast", "ratio")


def score(
    measured: tuple[Tensor, ...], theta: Scalar, alpha: Scalar, beta: Scalar, model: str, smoothing: float = 0.0
) -> Tensor:
    common, a_only, b_only = measured
    if model == "contrast":
        return theta * common - alpha * a_only - beta * b_only
    denominator = theta * common + alpha * a_only + beta * b_only + smoothing
    return torch.where(denominator == 0, 0, theta * common / torch.where(denominator == 0, 1, denominator))


def project(x: Tensor, features: Tensor | None, normalize: bool = False) -> Tensor:
    x = F.normalize(x, dim=-1) if normalize else x
    return x if features is None else x @ features.T


def membership(projections: Tensor, straight_through: bool) -> Tensor:
    step = (projections > 0).to(projections.dtype)
    if not straight_through:
        return step
    temperature = projections.detach().square().mean(-1, keepdim=True).sqrt() / 2
    soft = torch.sigmoid(projections / torch.where(temperature == 0, torch.inf, temperature))
    return step + (soft - soft.detach())


def paired_measures(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    *,
    intersection: str = "product",
    difference: str = "ignorematch",
    normalize: bool = False,
    straight_through: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    a, b = project(a, features, normalize), project(b, features, normalize)
    pair = Pair(a.relu(), b.relu(), membership(a, straight_through), membership(b, straight_through))
    return INTERSECTIONS[intersection](pair), DIFFERENCES[difference](pair), DIFFERENCES[difference](pair.mirrored())


def measures(a: Tensor, b: Tensor, features: Tensor | None, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    return paired_measures(a.unsqueeze(-2), b if b.dim() == 2 else b.unsqueeze(-3), features, **options)


def paired_similarity(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    *,
    model: str = "contrast",
    smoothing: float = 0.0,
    **options: Any,
) -> Tensor:
    theta, alpha, beta = (s.reshape(()) if isinstance(s, Tensor) else s for s in (theta, alpha, beta))
    return score(paired_measures(a, b, features, **options), theta, alpha, beta, model, smoothing)


def similarity(a: Tensor, b: Tensor, features: Tensor | None, *scalars: Scalar, **options: Any) -> Tensor:
    return paired_similarity(a.unsqueeze(-2), b if b.dim() == 2 else b.unsqueeze(-3), features, *scalars, **options)


def salience(x: Tensor, features: Tensor | None) -> Tensor:
    return project(x, features).relu().sum(-1)


def best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def topk(
    a: Tensor, b: Tensor, features: Tensor | None, k: int, *scalars: Scalar, **options: Any
) -> tuple[Tensor, Tensor]:
    return best(similarity(a, b, features, *scalars, **options), k)


def cross_entropy(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    target: Tensor,
    *scalars: Scalar,
    scale: float = 1.0,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    logits = scale * similarity(a, b, features, *scalars, **options) + (0 if bias is None else bias)
    logits, labels = logits.reshape(-1, len(b)), target.reshape(-1)
    loss = F.cross_entropy(
        logits, labels, class_weight, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    )
    counted = labels != ignore_index
    penalty = z_loss * logits.logsumexp(-1).square()
    if reduction == "none":
        return (loss + penalty * counted).reshape(target.shape)
    return loss + (penalty[counted].mean() if reduction == "mean" else penalty[counted].sum())
