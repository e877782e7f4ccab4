"""The binary model on the CPU: which kernel takes which job.

Kernels take the packed words as 32-bit halves, so that a vector of counts has as many lanes as one of scores.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tversky_kernels.backends.binary import Comparison, Engine, Found, Wanted, Weighting
from tversky_kernels.backends.cpu import columns, ordering, postings, scan, weighted
from tversky_kernels.backends.cpu.buffers import empty
from tversky_kernels.backends.cpu.dots import TILE_COLUMNS, TILE_ROWS, make_dots
from tversky_kernels.backends.cpu.elementwise import SPAN
from tversky_kernels.backends.cpu.settings import POPCOUNT, PROJECTION, UNUSED
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, elements, lanes, load
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.team import Team, groups, routine, share
from tversky_kernels.core.bits import Bits, SparseBits
from tversky_kernels.core.blocks import slices
from tversky_kernels.core.values import TopK

MANY_TARGETS = 1024  # fewer would leave most of a tile of columns empty
MANY_QUERIES = 64  # they repay transposing the targets for one call
MOST_TRANSPOSED = 1 << 27  # bytes of such targets
MOST_DENSITY = 0.2  # of such queries
WORDS_A_CALL = 1 << 28


@Kernel
@routine
def _count(team: Team, out: Matrix, words: Matrix) -> None:
    for i in share(team, words.rows):
        elements(out)[i] = columns.ones_in(words, i)


@Kernel
@routine
def _finish(
    team: Team, out: Matrix, shared: Matrix, u_counts: Matrix, v_counts: Matrix, single: int, w: Weighting
) -> None:
    spans = groups(out.columns, SPAN)
    for unit in share(team, out.rows * spans):
        i, start = unit // spans, unit % spans * SPAN
        for j in range(start, min(start + SPAN, out.columns), lanes(shared)):
            count = elements(u_counts)[i]
            a_only = count - load(shared, i, j)
            columns.store_scores(out, i, j, a_only, count, load(v_counts, 0, j), single, w)


_shared = {rows: Kernel(make_dots(POPCOUNT, rows, TILE_COLUMNS)) for rows in (1, TILE_ROWS)}


def _fill_by_popcount(out: Tensor, u: Bits, v: Bits, weighting: Weighting) -> None:
    threads, x, y = threads_for(u.words.numel() * len(v)), u.words.view(torch.int32), v.words.view(torch.int32)
    single = columns.is_exact_in_single(weighting, v.n_bits)
    for i in slices(len(u), WORDS_A_CALL // (v.words.numel() + 8 * len(v))):
        shared = out[i].view(torch.int32)
        _shared[1 if len(shared) == 1 else TILE_ROWS](threads, 1, shared, x[i], y, PROJECTION, UNUSED)
        _finish(threads, out[i], shared, u.counts[i], v.counts, single, weighting)


def _pays_to_transpose(u: Bits, v: Bits) -> bool:
    """By position, a pair costs as much as the query has ones. By popcount, it costs the same at any density."""
    large = len(u) >= MANY_QUERIES and len(v) >= MANY_TARGETS and v.words.nbytes <= MOST_TRANSPOSED
    return large and int(u.counts.sum()) <= MOST_DENSITY * len(u) * max(u.n_bits, 512)


def _searcher(library: Bits) -> ModuleType:
    return postings if isinstance(library, SparseBits) else scan


class CpuEngine(Engine):
    def count(self, out: Tensor, words: Tensor) -> None:
        _count(threads_for(words.numel()), out, words.view(torch.int32))

    def held_per_vector(self, comparison: Comparison) -> int:
        return 1

    def block(self, comparison: Comparison) -> Tensor:
        u, v, weighting, weights, left_out = comparison
        if left_out is not None:
            return super().block(comparison)
        out = empty((len(u), len(v)), torch.float32)
        if weights is not None:
            weighted.fill_scores(out, u, v, weights, weighting)
        elif _pays_to_transpose(u, v):
            columns.fill_scores(out, u, v, weighting)
        else:
            _fill_by_popcount(out, u, v, weighting)
        return out

    def build_index(self, library: Bits) -> bool:
        if not (len(library.ones.values) if isinstance(library, SparseBits) else len(library) >= MANY_TARGETS):
            return False
        if not library.index:
            with torch.inference_mode(False):
                library.index.update(_searcher(library).build_index(library)._asdict())
        return True

    def _scan(self, whole: Comparison, wanted: Wanted) -> Any:
        """None where every pair is scored instead."""
        library, searcher = whole.v, _searcher(whole.v)
        if (whole.weights is not None and searcher is scan) or not self.build_index(library):
            return None
        index = searcher.Index(**library.index)
        if not searcher.fits(index, library):
            raise ValueError("the library's index was made for other vectors")
        return searcher.Scan(whole, index, wanted)

    def topk(self, whole: Comparison, k: int, wanted: Wanted) -> TopK:
        by_index = self._scan(whole, wanted)
        return by_index.topk(k) if by_index else super().topk(whole, k, wanted)

    def search(self, whole: Comparison, wanted: Wanted) -> Found:
        by_index = self._scan(whole, wanted)
        return by_index.search() if by_index else super().search(whole, wanted)

    def in_order(self, found: Found, queries: int, targets: int) -> tuple[Tensor, Tensor, Tensor]:
        return ordering.in_order(found, queries, targets)
