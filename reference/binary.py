"""Tversky's 1977 model on 0/1 vectors, in float64."""

import torch
from torch import Tensor

from reference.continuous import Scalar, best, score


def similarity(
    u: Tensor,
    v: Tensor,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    *,
    model: str = "contrast",
    weights: Tensor | None = None,
) -> Tensor:
    """Scores [N, M] of u [N, positions] against v [M, positions]."""
    u, v = u.bool()[:, None], v.bool()[None]
    weights = torch.ones(u.shape[-1], device=u.device) if weights is None else weights
    measured = tuple((positions * weights.double()).sum(-1) for positions in (u & v, u & ~v, v & ~u))
    return score(measured, theta, alpha, beta, model)


def hits(scores: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = (scores.float() >= torch.tensor(threshold, dtype=torch.float32)).nonzero(as_tuple=True)
    return rows, columns, scores[rows, columns]


def topk(scores: Tensor, k: int, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """The best of the pairs that are allowed, then −inf and −1."""
    values, indices = best(scores.float().masked_fill(~allowed, -torch.inf), k)
    return values, indices.masked_fill(~allowed.gather(1, indices), -1)


def neighbors(scores: Tensor, threshold: float | None, k: int | None) -> tuple[Tensor, Tensor, Tensor]:
    allowed = ~torch.eye(len(scores), dtype=torch.bool, device=scores.device)
    if threshold is not None:
        allowed &= scores.float() >= torch.tensor(threshold, dtype=torch.float32)
    if k is not None:
        places = best(scores.float().masked_fill(~allowed, -torch.inf), len(scores))[1].argsort(1)
        allowed &= places < k
    rows, columns = allowed.nonzero(as_tuple=True)
    return rows, columns, scores[rows, columns]
