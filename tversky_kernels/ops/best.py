"""The k best rows of b for each row of a, from one block of scores at a time."""

import torch

from tversky_kernels import backends
from tversky_kernels.backends.ranking import joined
from tversky_kernels.core.blocks import blocks
from tversky_kernels.core.values import Problem, TopK, dense
from tversky_kernels.ops.registry import kernel_op


def _unranked(problem: Problem, k: int, backend: str) -> TopK:
    shape = (*problem.a.shape[:-1], k)
    return TopK(problem.a.new_empty(shape), problem.a.new_empty(shape, dtype=torch.int64))


@kernel_op(_unranked)
def rank(problem: Problem, k: int, backend: str) -> TopK:
    a, b, features, chosen = problem.a, problem.b, dense(problem.features), backends.get(backend, problem.a.device)
    if a.numel() == 0 or k == 0:
        return _unranked(problem, k, backend)
    if a.dim() == 3:
        found = [rank(problem.between(x, y, features), k, backend) for x, y in zip(a, b, strict=True)]
        return TopK(*map(torch.stack, zip(*found, strict=True)))
    pa = chosen.project(a.contiguous(), features)
    rows, columns = blocks(len(a), len(b), pa.shape[1], chosen.block_scores)
    rankings = [chosen.ranking(k) for _ in rows]
    for j in columns:
        pb = chosen.project(b[j].contiguous(), features)
        for i, ranking in zip(rows, rankings, strict=True):
            chosen.offer(ranking, problem.between(pa[i], pb), j.start)
    values, indices = joined(rankings)
    return TopK(values.to(a.dtype), indices)
