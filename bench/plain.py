"""The best plain PyTorch that a user would write: matrix products where the reduction allows, broadcasting where not.

Only the sums that the options need are computed. The differences are exact sums, never salience minus the shared part.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def activate(x: Tensor, features: Tensor | None) -> Tensor:
    return (x if features is None else F.linear(x, features)).relu()


def absent(strengths: Tensor) -> Tensor:
    return (strengths == 0).to(strengths.dtype)


def present(strengths: Tensor) -> Tensor:
    return (strengths > 0).to(strengths.dtype)


def root(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 1).sqrt() * (x > 0)


def softmin_term(a: Tensor, b: Tensor) -> Tensor:
    return (b + (a - b) * torch.sigmoid(b - a)) * ((a > 0) & (b > 0))


def broadcast_sum(name: str, a: Tensor, b: Tensor) -> Tensor:
    return (torch.minimum if name == "min" else softmin_term)(a[:, None], b[None]).sum(-1)


def keops_sum(name: str, a: Tensor, b: Tensor) -> Tensor:
    """The same sums in KeOps, which reduces over features with the pair as its batch."""
    from pykeops.torch import LazyTensor

    x, y = LazyTensor(a[:, None, None, :, None].contiguous()), LazyTensor(b[None, :, None, :, None].contiguous())
    if name == "min":
        terms = 0.5 * (x + y - (x - y).abs())
    else:
        terms = (y + (x - y) / (1 + (x - y).exp())) * x.sign() * y.sign()
    return terms.sum(dim=3).view(len(a), len(b))


def measures_of(
    a: Tensor,
    b: Tensor,
    intersection: str = "product",
    difference: str = "ignorematch",
    dot: Callable[[Tensor, Tensor], Tensor] = F.linear,
    feature_sum: Callable[[str, Tensor, Tensor], Tensor] = broadcast_sum,
) -> tuple[Tensor, Tensor, Tensor]:
    if intersection in ("max", "mean") or "pooled" in intersection or difference != "ignorematch":
        u, v = dot(a, present(b)), dot(present(a), b)
    if intersection in ("min", "max") or difference in ("subtractmatch", "excess"):
        least = feature_sum("min", a, b)
    common = {
        "product": lambda: dot(a, b),
        "min": lambda: least,
        "max": lambda: u + v - least,
        "mean": lambda: (u + v) / 2,
        "gmean": lambda: dot(root(a), root(b)),
        "softmin": lambda: feature_sum("softmin", a, b),
        "pooled_min": lambda: torch.minimum(u, v),
        "pooled_max": lambda: torch.maximum(u, v),
        "pooled_gmean": lambda: root(u * v),
        "pooled_softmin": lambda: -torch.logaddexp(-u, -v),
    }[intersection]()
    if difference == "subtractmatch":
        return common, u - least, v - least
    a_only, b_only = dot(a, absent(b)), dot(absent(a), b)
    if difference == "excess":
        return common, a_only + u - least, b_only + v - least
    if difference == "pooled_subtractmatch":
        return common, a_only + (u - v).relu(), b_only + (v - u).relu()
    return common, a_only, b_only


def score(measured: tuple[Tensor, ...], theta: Tensor, alpha: Tensor, beta: Tensor, model: str = "contrast") -> Tensor:
    common, a_only, b_only = measured
    if model == "contrast":
        return theta * common - alpha * a_only - beta * b_only
    alike = theta * common
    return alike / (alike + alpha * a_only + beta * b_only).clamp_min(1e-30)


def measures(a: Tensor, b: Tensor, features: Tensor, **options) -> tuple[Tensor, Tensor, Tensor]:
    return measures_of(activate(a, features), activate(b, features), **options)


def similarity(a: Tensor, b: Tensor, features: Tensor, *scalars: Tensor, model: str = "contrast", **options) -> Tensor:
    return score(measures(a, b, features, **options), *scalars, model)


def paired_similarity(a: Tensor, b: Tensor, features: Tensor, *scalars: Tensor, **options) -> Tensor:
    def feature_sum(name: str, x: Tensor, y: Tensor) -> Tensor:
        return (torch.minimum if name == "min" else softmin_term)(x, y).sum(-1)

    return similarity(a, b, features, *scalars, dot=lambda x, y: (x * y).sum(-1), feature_sum=feature_sum, **options)


def salience(x: Tensor, features: Tensor) -> Tensor:
    return activate(x, features).sum(-1)


def cross_entropy(a: Tensor, b: Tensor, features: Tensor, target: Tensor, *scalars: Tensor, scale: float) -> Tensor:
    return F.cross_entropy(similarity(a, b, features, *(scale * scalar for scalar in scalars)), target)


def kept_scores(a: Tensor, strengths: Tensor, lacking: Tensor, *scalars: Tensor) -> Tensor:
    """The default score from activations, against targets whose strengths and absences were kept."""
    return score((F.linear(a, strengths), F.linear(a, lacking), F.linear(absent(a), strengths)), *scalars)


def chunked_topk(score_chunk: Callable[[slice], Tensor], targets: int, k: int, chunk: int) -> tuple[Tensor, Tensor]:
    starts = range(0, targets, chunk)
    found = [score_chunk(slice(start, start + chunk)).topk(min(k, targets - start)) for start in starts]
    values, order = torch.cat([part.values for part in found], 1).topk(k)
    return values, torch.cat([part.indices + start for part, start in zip(found, starts, strict=True)], 1).gather(
        1, order
    )


def tanimoto(x: Tensor, y: Tensor, x_counts: Tensor, y_counts: Tensor, ranked: bool) -> object:
    """The top 10, or the pairs that reach 0.7, of unpacked 0/1 rows."""
    common = (x @ y.T).float()
    scores = common / (x_counts[:, None] + y_counts - common)
    return scores.topk(10) if ranked else (scores >= 0.7).nonzero()
