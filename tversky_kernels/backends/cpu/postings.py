"""Top-k and threshold search over sparse sets, by a list for each position of the targets that have it.

A query adds its weights to the targets on its own lists. The others share nothing with it, so their score depends on
their size alone, and they are only looked at if the best such score could be kept.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import COLUMN_BITS, MOST_VECTORS, Comparison, Found, Wanted, Weighting
from tversky_kernels.backends.cpu import harvest
from tversky_kernels.backends.cpu.buffers import scratch
from tversky_kernels.backends.cpu.harvest import DONE, PLACE, Basket, Goal, bar_of, keep, least_common, may_go_on
from tversky_kernels.backends.cpu.settings import f
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, elements, piece, prefetch, zeros
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.team import Team, inlined, routine, share
from tversky_kernels.backends.cpu.simd.tiles import first, lane_sums
from tversky_kernels.core.bits import Bits, SparseBits
from tversky_kernels.core.blocks import slices
from tversky_kernels.core.values import TopK

BUCKET = 2  # entries, on average up to twice as many
PIECE = 1 << 16  # entries that are worked on at once, so that building takes no more memory than the index
STRIPE = 16  # queries in a row that go to one worker, whose heaps then share no cache line with another's
# The kernel leaves its sums as zeros. Keeping them spares a search the time of clearing one for each target.
_zeros: WeakKeyDictionary[Bits, np.ndarray] = WeakKeyDictionary()


class Index(NamedTuple):
    postings: Tensor  # int64 [ones]: position << COLUMN_BITS | target, ascending
    buckets: Tensor  # int64: where the postings of each run of 2**shift positions start, and where the last ends
    facts: Tensor  # int64: that shift, and the least and the greatest count


def build_index(library: SparseBits) -> Index:
    positions = library.ones.values.numpy()
    postings = np.repeat(np.arange(len(library)), library.counts.numpy())
    for part in slices(len(postings), PIECE):
        postings[part] |= positions[part] << COLUMN_BITS
    postings.sort()
    last = int(positions.max())
    shift = (last * BUCKET // len(postings)).bit_length()
    buckets = np.full((last >> shift) + 2, len(postings))
    for part in slices(len(buckets) - 1, PIECE):
        buckets[part] = np.searchsorted(postings, np.arange(part.start, part.stop) << shift + COLUMN_BITS)
    facts = np.array([shift, *map(int, library.counts.aminmax())])
    return Index(*map(torch.from_numpy, (postings, buckets, facts)))


def fits(index: Index, library: SparseBits) -> bool:
    return index.postings.shape == library.ones.values.shape and all(x.dtype == torch.int64 for x in index)


@inlined
def _span(starts: Matrix, row: int, values: Matrix) -> tuple[int, int]:
    """Inside `values`, whatever a damaged file says."""
    return max(0, elements(starts)[row]), min(values.columns, elements(starts)[row + 1])


@inlined
def _weight(weights: Matrix, position: int) -> float:
    return elements(weights)[position] if 0 <= position < weights.columns else 1.0


@inlined
def _first_posting(postings: Matrix, buckets: Matrix, shift: int, position: int, target: int) -> int:
    if not 0 <= position >> shift < buckets.columns - 1:
        return postings.columns
    low, high = _span(buckets, position >> shift, postings)
    key, left = position << COLUMN_BITS | target, high - low
    while left > 2 * BUCKET:
        low, left = low + (elements(postings)[low + left // 2 - 1] < key) * (left // 2), left - left // 2
    found = low
    for at in range(low, low + 2 * BUCKET):  # always as many, and with no branch to mispredict
        found += (at < postings.columns) & (elements(postings)[min(at, postings.columns - 1)] < key)
    return found


@inlined
def _score(like: Matrix, measured: Any, w: Weighting) -> Any:
    zero = lane_sums(zeros(like, 1, 1))
    return np.float32(first(f.score((zero + measured[0], zero + measured[1], zero + measured[2]), w.model, w)))


@routine
def _merged(u: Matrix, u_span: Any, v: Matrix, v_span: Any, weights: Matrix) -> tuple[float, float, float]:
    """The three sums, each on its own, since a total minus the common part could lose a small weight."""
    (at, stop), (other, other_stop), common, a_only, b_only = u_span, v_span, 0.0, 0.0, 0.0
    while at < stop or other < other_stop:
        x, y = elements(u)[at] if at < stop else 1 << 62, elements(v)[other] if other < other_stop else 1 << 62
        weight = _weight(weights, min(x, y))
        common, a_only, b_only = common + weight * (x == y), a_only + weight * (x < y), b_only + weight * (y < x)
        at, other = at + (x <= y), other + (y <= x)
    return common, a_only, b_only


@Kernel
@routine
def _weigh(team: Team, out: Matrix, positions: Matrix, starts: Matrix, weights: Matrix) -> None:
    for j in share(team, out.columns):
        (start, stop), total = _span(starts, j, positions), 0.0
        for at in range(start, stop):
            total += _weight(weights, elements(positions)[at])
        elements(out)[j] = total


@inlined
def _query_at(place: int, worker: int, workers: int) -> int:
    return (place // STRIPE * workers + worker) * STRIPE + place % STRIPE


@inlined
def _fetch(postings: Matrix, buckets: Matrix, shift: int, u: Matrix, u_starts: Matrix, i: int) -> None:
    """The lists of query i + 1, and where those of the one after it are."""
    for ahead in range(i + 1, min(i + 3, u_starts.columns - 1)):
        start, stop = _span(u_starts, ahead, u)
        for one in range(start, stop):
            bucket = min(max(elements(u)[one] >> shift, 0), buckets.columns - 1)
            if ahead == i + 1:
                prefetch(postings, elements(buckets)[bucket], 2)
                prefetch(postings, elements(buckets)[bucket] + 2 * BUCKET, 2)
            else:
                prefetch(buckets, bucket, 2)


class Facts(NamedTuple):
    shift: int
    smallest: float  # of the targets' sizes
    largest: float
    masked: int


@Kernel
@routine
def _walk(
    team: Team,
    all_shared: Matrix,
    all_touched: Matrix,
    values: Matrix,
    keys: Matrix,
    progress: Matrix,
    goal: Goal,
    u: Matrix,
    u_starts: Matrix,
    v: Matrix,
    v_starts: Matrix,
    sizes: Matrix,
    postings: Matrix,
    buckets: Matrix,
    weights: Matrix,
    flags: Matrix,
    facts: Facts,
    w: Weighting,
) -> None:
    workers, targets = progress.rows, sizes.columns
    for worker in share(team, workers):
        state, work = piece(progress, worker, workers), 0
        shared, touched = elements(piece(all_shared, worker, workers)), elements(piece(all_touched, worker, workers))
        basket, i = Basket(values, keys, state, worker, goal), _query_at(elements(state)[PLACE], worker, workers)
        while i < u_starts.columns - 1 and may_go_on(basket, work, targets):
            span, lowest, size, reached = _span(u_starts, i, u), i if goal.once else 0, 0.0, 0
            _fetch(postings, buckets, facts.shift, u, u_starts, i)
            for one in range(span[0], span[1]):
                position = elements(u)[one]
                weight = _weight(weights, position)
                at = _first_posting(postings, buckets, facts.shift, position, lowest)
                size, work = size + weight, work + 8
                while weight and at < postings.columns and elements(postings)[at] >> COLUMN_BITS == position:
                    j = min(elements(postings)[at] & MOST_VECTORS, targets - 1)
                    touched[reached], reached = j, reached + (shared[j] == 0)
                    shared[j] += weight
                    at, work = at + 1, work + 1

            bar = bar_of(basket, i)
            base, slope = least_common(w, bar, size, facts.largest)
            for entry in range(reached):
                j = touched[entry]
                common, other = shared[j], elements(sizes)[j]
                if common < base + slope * other or (facts.masked and not elements(flags)[j]):
                    continue
                measured = common, size - common, other - common
                if weights.columns:
                    measured = _merged(u, span, v, _span(v_starts, j, v), weights)
                keep(basket, i, i, j, _score(all_shared, measured, w))
                if bar != bar_of(basket, i):
                    bar = bar_of(basket, i)
                    base, slope = least_common(w, bar, size, facts.largest)
                work += 8

            bound = max(
                _score(all_shared, (0, size, facts.smallest), w), _score(all_shared, (0, size, facts.largest), w)
            )
            for j in range(lowest, targets):
                bar, work = bar_of(basket, i), work + 1
                if bound < bar or (goal.ranked and bound == bar and elements(keys)[i * keys.columns] < j):
                    break
                other = float(elements(sizes)[j])
                if shared[j] == 0 and base + slope * other <= 0 and not (facts.masked and not elements(flags)[j]):
                    keep(basket, i, i, j, _score(all_shared, (0, size, other), w))
            for entry in range(reached):
                shared[touched[entry]] = 0
            elements(state)[PLACE] += 1
            i, work = _query_at(elements(state)[PLACE], worker, workers), work + 8
        elements(state)[DONE] = i >= u_starts.columns - 1


class Scan:
    def __init__(self, whole: Comparison, index: Index, wanted: Wanted) -> None:
        u, v, weights = whole.u.sparse().ones, whole.v.sparse().ones, whole.weights
        self.library, self.queries, self.wanted = whole.v, len(whole.u), wanted
        self.threads = min(-(-self.queries // STRIPE), threads_for(self.queries * len(whole.v)))
        sizes, (shift, smallest, largest) = whole.v.counts, index.facts.tolist()
        if weights is not None:
            sizes = scratch(sizes.shape, np.float64)
            _weigh(threads_for(len(v.values)), sizes, v.values, v.starts, weights)
            smallest, largest = sizes.aminmax()
        facts = Facts(shift, float(smallest), float(largest), int(wanted.where is not None))
        # A kernel takes no empty tensor, so `index.facts` stands in for what is not read.
        flags = (index.facts if wanted.where is None else wanted.where).view(torch.uint8)
        sets = u.values if u.values.numel() else index.facts, u.starts, v.values, v.starts, sizes
        self.rest = *sets, index.postings, index.buckets, weights, flags, facts, whole.weighting

    def _launch(self, *harvested: Any) -> None:
        shape, shared = (self.threads, len(self.library)), _zeros.pop(self.library, None)
        if shared is None or shared.shape[0] < self.threads:
            shared = np.zeros(shape)
        touched = scratch((self.threads, shape[1] + 1), np.int32)
        _walk(self.threads, torch.from_numpy(shared[: self.threads]), touched, *harvested, *self.rest)
        _zeros[self.library] = shared

    def topk(self, k: int) -> TopK:
        return harvest.best(self._launch, self.threads, self.queries, 1, k, self.wanted)

    def search(self) -> Found:
        return harvest.every([self._launch], self.threads, len(self.library), self.wanted)
