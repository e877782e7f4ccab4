"""Binary scores a block at a time, in plain PyTorch. The other backends replace the steps that they do faster.

Every engine computes a score in float64 and rounds it once.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tversky_kernels.backends.ranking import Ranking, joined
from tversky_kernels.core import formulas
from tversky_kernels.core.bits import Bits
from tversky_kernels.core.blocks import blocks
from tversky_kernels.core.values import TopK

if TYPE_CHECKING:
    from tversky_kernels.backends.primitives import Primitives


class Weighting(NamedTuple):
    theta: float
    alpha: float
    beta: float
    model: int
    smoothing: float = 0.0


class Comparison(NamedTuple):
    """Both sides are contiguous rows, and not empty."""

    u: Bits
    v: Bits
    weighting: Weighting
    weights: Tensor | None = None


class Found(NamedTuple):
    pairs: Tensor  # row·len(v) + column, in any order
    values: Tensor


COMMON = Weighting(1.0, 0.0, 0.0, formulas.CONTRAST)


def measures_of(common: Tensor, u: Bits, v: Bits) -> tuple[Tensor, Tensor, Tensor]:
    return common, u.counts[:, None] - common, v.counts - common


def weighted_measures(u: Bits, v: Bits, weights: Tensor, product: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Three sums, because a total minus the common part would lose a small weight beside a large one."""
    in_u, in_v = u.unpack(), v.unpack().double()
    return product(in_u * weights, in_v), product(in_u * weights, 1 - in_v), product(~in_u * weights, in_v)


class Engine:
    def __init__(self, backend: "Primitives") -> None:
        self.backend = backend

    def count(self, out: Tensor, words: Tensor) -> None:
        ones = words.view(torch.uint8)
        for shift, mask in (1, 0x55), (2, 0x33), (4, 0x0F):
            ones = (ones & mask) + (ones >> shift & mask)
        torch.sum(ones, 1, dtype=torch.int32, out=out)

    def block(self, comparison: Comparison) -> Tensor:
        u, v, weighting, weights = comparison
        if weights is None:
            measured = measures_of(self.backend.matmul(u.unpack().float(), v.unpack().float()).double(), u, v)
        else:
            measured = weighted_measures(u, v, weights, self.backend.matmul)
        return formulas.score(measured, weighting.model, weighting).float()

    def held_per_vector(self, comparison: Comparison) -> int:
        """How many numbers `block` makes of each vector."""
        return comparison.u.n_bits

    def offer(self, ranking: Ranking, block: Comparison, start: int) -> None:
        ranking.offer(self.block(block), start)

    def hits(self, block: Comparison, least: float) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, columns and float32 scores of a block's pairs that score `least`, a float32, or more."""
        scores = self.block(block)
        rows, columns = (scores >= least).nonzero(as_tuple=True)
        return rows, columns, scores[rows, columns]

    def _blocks(self, whole: Comparison) -> Iterator[tuple[slice, slice, Comparison]]:
        rows, columns = blocks(len(whole.u), len(whole.v), self.held_per_vector(whole), self.backend.block_scores)
        return ((i, j, whole._replace(u=whole.u[i], v=whole.v[j])) for i in rows for j in columns)

    def similarity(self, whole: Comparison) -> Tensor:
        if self.held_per_vector(whole) == 1:
            return self.block(whole)
        out = whole.u.words.new_empty((len(whole.u), len(whole.v)), dtype=torch.float32)
        for i, j, block in self._blocks(whole):
            out[i, j] = self.block(block)
        return out

    def topk(self, whole: Comparison, k: int) -> TopK:
        rankings = []
        for _, j, block in self._blocks(whole):
            if j.start == 0:
                rankings.append(self.backend.ranking(k))
            self.offer(rankings[-1], block, j.start)
        return joined(rankings)

    def search(self, whole: Comparison, least: float) -> Found:
        found = []
        for i, j, block in self._blocks(whole):
            rows, columns, values = self.hits(block, least)
            found.append(Found((rows + i.start) * len(whole.v) + columns + j.start, values))
        return Found(*map(torch.cat, zip(*found, strict=True)))
