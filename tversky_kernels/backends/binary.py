"""Binary scores a block at a time, in plain PyTorch. The other backends replace the steps that they do faster.

Every engine computes a score in float64 and rounds it once.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tversky_kernels.backends.ranking import Ranking, joined
from tversky_kernels.core import formulas
from tversky_kernels.core.bits import Bits, SparseBits, words_of
from tversky_kernels.core.blocks import blocks, slices
from tversky_kernels.core.values import TopK

if TYPE_CHECKING:
    from tversky_kernels.backends.primitives import Primitives

COLUMN_BITS = 31  # a pair is row << COLUMN_BITS | column
MOST_VECTORS = (1 << COLUMN_BITS) - 1
NARROWED_BITS = 2048  # about how many ones a block of sparse queries has


class Weighting(NamedTuple):
    theta: float
    alpha: float
    beta: float
    model: int
    smoothing: float = 0.0


class Comparison(NamedTuple):
    """An engine gets contiguous rows, not empty, and sparse on both sides or on neither."""

    u: Bits
    v: Bits
    weighting: Weighting
    weights: Tensor | None = None
    left_out: Tensor | None = None  # for each target, the weight of its ones that `narrowed` dropped


class Wanted(NamedTuple):
    least: float = -math.inf  # a float32. Top-k may fill a place that no target reaches it for with anything lower
    where: Tensor | None = None  # the targets to consider: at least one, and at least k
    once: bool = False  # u is v and the score is symmetric: each pair one way round only


class Found(NamedTuple):
    pairs: Tensor  # in any order
    values: Tensor

    @property
    def rows(self) -> Tensor:
        return self.pairs >> COLUMN_BITS

    @property
    def columns(self) -> Tensor:
        return self.pairs & MOST_VECTORS


COMMON = Weighting(1.0, 0.0, 0.0, formulas.CONTRAST)


def pair_keys(rows: Tensor, columns: Tensor) -> Tensor:
    return rows << COLUMN_BITS | columns


def measures_of(common: Tensor, u: Bits, v: Bits) -> tuple[Tensor, Tensor, Tensor]:
    return common, u.counts[:, None] - common, v.counts - common


def weighted_measures(comparison: Comparison, product: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Three sums, because a total minus the common part would lose a small weight beside a large one."""
    in_u, in_v, weights = comparison.u.unpack(), comparison.v.unpack().double(), comparison.weights
    assert weights is not None
    b_only = product(~in_u * weights, in_v) + (0 if comparison.left_out is None else comparison.left_out)
    return product(in_u * weights, in_v), product(in_u * weights, 1 - in_v), b_only


def narrowed(comparison: Comparison) -> Comparison:
    """Sparse sets packed over just the positions that a query has. They keep their counts, and so their scores."""
    u, v, weights = comparison.u, comparison.v, comparison.weights
    if not isinstance(u, SparseBits) or not isinstance(v, SparseBits):
        return comparison
    kept = torch.cat((u.ones.values, u.ones.values.new_zeros(1))).unique()  # never empty

    def side(sets: SparseBits) -> tuple[Bits, Tensor | None]:
        owners, positions = sets.ones.owners(), sets.ones.values
        places = torch.searchsorted(kept, positions).clamp_(max=len(kept) - 1)
        found = kept[places] == positions
        bits = Bits(words_of(owners[found], places[found], len(sets), len(kept)), sets.counts, len(kept))
        if weights is None:
            return bits, None
        return bits, weights.new_zeros(len(sets)).index_put((owners,), weights[positions] * ~found, accumulate=True)

    targets, left_out = side(v)
    return Comparison(side(u)[0], targets, comparison.weighting, None if weights is None else weights[kept], left_out)


class Engine:
    def __init__(self, backend: "Primitives") -> None:
        self.backend = backend

    def count(self, out: Tensor, words: Tensor) -> None:
        ones = words.view(torch.uint8)
        for shift, mask in (1, 0x55), (2, 0x33), (4, 0x0F):
            ones = (ones & mask) + (ones >> shift & mask)
        torch.sum(ones, 1, dtype=torch.int32, out=out)

    def build_index(self, library: Bits) -> bool:
        """Whether this engine searches the library by an index, which it then has."""
        return False

    def block(self, comparison: Comparison) -> Tensor:
        u, v, weighting = comparison.u, comparison.v, comparison.weighting
        if comparison.weights is None:
            measured = measures_of(self.backend.matmul(u.unpack().float(), v.unpack().float()).double(), u, v)
        else:
            measured = weighted_measures(comparison, self.backend.matmul)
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

    def cuts(self, whole: Comparison, targets: int) -> tuple[list[slice], list[slice]]:
        """The rows and the columns of the blocks."""
        if not isinstance(whole.u, SparseBits):
            return blocks(len(whole.u), targets, self.held_per_vector(whole), self.backend.block_scores)
        rows = slices(len(whole.u), NARROWED_BITS * len(whole.u) // (len(whole.u.ones.values) + len(whole.u)))
        return rows, blocks(rows[0].stop, targets, NARROWED_BITS, self.backend.block_scores)[1]

    def _blocks(
        self, whole: Comparison, allowed: Tensor | None = None, once: bool = False
    ) -> Iterator[tuple[slice, slice, Comparison]]:
        """With `allowed`, columns count among those targets. With `once`, no block lies below the diagonal."""
        u, v = whole.u.with_ids(None), whole.v.with_ids(None)
        rows, columns = self.cuts(whole, len(v if allowed is None else allowed))
        for i in rows:
            queries = u[i]
            for j in columns:
                if not once or j.stop > i.start:
                    yield i, j, narrowed(whole._replace(u=queries, v=v[j if allowed is None else allowed[j]]))

    def similarity(self, whole: Comparison) -> Tensor:
        if self.held_per_vector(whole) == 1 and not isinstance(whole.u, SparseBits):
            return self.block(whole)
        out = self.backend.empty((len(whole.u), len(whole.v)), torch.float32, whole.u.device)
        for i, j, block in self._blocks(whole):
            out[i, j] = self.block(block)
        return out

    def topk(self, whole: Comparison, k: int, wanted: Wanted) -> TopK:
        rankings, allowed = [], None if wanted.where is None else wanted.where.nonzero().flatten()
        for _, j, block in self._blocks(whole, allowed):
            if j.start == 0:
                rankings.append(self.backend.ranking(k))
            self.offer(rankings[-1], block, j.start)
        values, indices = joined(rankings)
        return TopK(values, indices if allowed is None else allowed[indices])

    def search(self, whole: Comparison, wanted: Wanted) -> Found:
        empty, allowed = whole.u.counts.new_empty(0), None if wanted.where is None else wanted.where.nonzero().flatten()
        found = [Found(empty.long(), empty.float())]
        for i, j, block in self._blocks(whole, allowed, wanted.once):
            rows, columns, values = self.hits(block, wanted.least)
            rows, columns = rows + i.start, columns + j.start if allowed is None else allowed[j][columns]
            kept: Any = rows <= columns if wanted.once else slice(None)
            found.append(Found(pair_keys(rows, columns)[kept], values[kept]))
        return Found(*map(torch.cat, zip(*found, strict=True)))

    def in_order(self, found: Found, queries: int, targets: int) -> tuple[Tensor, Tensor, Tensor]:
        """Rows, columns and values, by row and then column. It may overwrite `found`."""
        pairs, order = found.pairs.sort()
        found = Found(pairs, found.values[order])
        return found.rows, found.columns, found.values
