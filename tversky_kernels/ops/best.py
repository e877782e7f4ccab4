"""The k best rows of b for each row of a, from one block of scores at a time."""

from functools import partial

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.backends.pipeline import Backend
from tversky_kernels.backends.ranking import joined
from tversky_kernels.core import plain
from tversky_kernels.core.blocks import blocks
from tversky_kernels.core.values import Problem, TopK, dense
from tversky_kernels.ops.registry import kernel_op
from tversky_kernels.ops.routes import is_making_onnx

FEW_SCORES = 1 << 16  # a backend may make these in one pass, projections included


def _unfilled(problem: Problem, k: int, where: Tensor | None, backend: str) -> TopK:
    shape = (*problem.a.shape[:-1], k)
    return TopK(problem.a.new_full(shape, -torch.inf), problem.a.new_full(shape, -1, dtype=torch.int64))


@kernel_op(_unfilled)
def rank(problem: Problem, k: int, where: Tensor | None, backend: str) -> TopK:
    a, b, allowed = problem.a, problem.b, None if where is None else where.nonzero().flatten()
    if a.numel() == 0 or k == 0 or (allowed is not None and len(allowed) == 0):
        return _unfilled(problem, k, where, backend)
    if a.dim() == 3:
        each = [rank(problem.between(x, y, problem.features), k, where, backend) for x, y in zip(a, b, strict=True)]
        return TopK(*map(torch.stack, zip(*each, strict=True)))
    found = backends.run(
        backend, a.device, partial(_rank, problem, k if allowed is None else min(k, len(allowed)), allowed)
    )
    if allowed is None or len(allowed) >= k:
        return found
    out = _unfilled(problem, k, where, backend)
    out.values[:, : len(allowed)], out.indices[:, : len(allowed)] = found
    return out


def _rank(problem: Problem, k: int, allowed: Tensor | None, backend: Backend) -> TopK:
    a, b, features = problem.a, problem.b, problem.features
    allowed = backend.shortlist(problem, k) if allowed is None else allowed
    n, m = a.shape[0], (b if allowed is None else allowed).shape[0]
    rows, columns = blocks(n, m, a.shape[1] if features is None else features.shape[0], backend.block_scores)
    rankings = [backend.ranking(k) for _ in rows]
    if allowed is None and n * m <= min(FEW_SCORES, backend.block_scores):
        backend.offer(rankings[0], problem.contiguous(), 0)
    else:
        features = dense(features)
        pa = backend.project(a.contiguous(), features)
        for j in columns:
            pb = backend.project(b[j].contiguous() if allowed is None else b.index_select(0, allowed[j]), features)
            for i, ranking in zip(rows, rankings, strict=True):
                backend.offer(ranking, problem.between(pa[i], pb), j.start)
    values, indices = joined(rankings)
    return TopK(
        values if values.dtype == a.dtype else values.to(a.dtype), indices if allowed is None else allowed[indices]
    )


def plain_rank(problem: Problem, k: int, where: Tensor | None) -> TopK:
    """It holds every score."""
    scores = plain.scores(problem).to(problem.a.dtype).detach()
    scores = scores if where is None else scores.masked_fill(~where, -torch.inf)
    # ONNX gives ties to the lower index by itself, and has no stable sort.
    values, indices = (
        scores.topk(k) if is_making_onnx() else (x[..., :k] for x in scores.sort(descending=True, stable=True))
    )
    return TopK(values, indices if where is None else indices.masked_fill(~where[indices], -1))
