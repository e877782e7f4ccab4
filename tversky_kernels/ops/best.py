"""The k best rows of b for each row of a, from one block of scores at a time."""

from typing import Any

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.backends.ranking import joined
from tversky_kernels.ops.blocks import blocks
from tversky_kernels.ops.library import PLAN, SCALARS, kernel_op
from tversky_kernels.ops.scores import dense
from tversky_kernels.plan import make_plan


def _fake(a: Tensor, b: Tensor, features: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    return a.new_empty((*a.shape[:-1], k)), a.new_empty((*a.shape[:-1], k), dtype=torch.int64)


@kernel_op(f"_best(Tensor a, Tensor b, Tensor? features, SymInt k, {SCALARS}, {PLAN}) -> (Tensor, Tensor)", _fake)
def best(a: Tensor, b: Tensor, features: Tensor | None, k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    theta, alpha, beta, *options, name = rest
    backend, plan = backends.get(name, a.device), make_plan(*options)
    if a.numel() == 0 or k == 0:
        return _fake(a, b, features, k)
    if a.dim() == 3:
        found = [best(x, y, features, k, *rest) for x, y in zip(a, b, strict=True)]
        return torch.stack([values for values, _ in found]), torch.stack([indices for _, indices in found])
    a, features = dense(a, features)
    pa = backend.project(a, features)
    rows, columns = blocks(len(a), len(b), pa.shape[1], backend.block_scores)
    rankings = [backend.ranking(k) for _ in rows]
    for j in columns:
        pb = backend.project(b[j].contiguous(), features)
        for i, ranking in zip(rows, rankings, strict=True):
            ranking.offer(backend.compare(pa[i], pb, (theta, alpha, beta), None, plan, a.dtype)[0], j.start)
    values, indices = joined(rankings)
    return values.to(a.dtype), indices
