"""Top-k and threshold search over packed vectors, by their columns.

Targets lie in order of their counts, so one number says how many of a query's ones the targets of a tile may lack and
still reach the bar. The counters start that far below overflow, and a tile is left when all of them have overflowed.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import Comparison, Found, Wanted, Weighting
from tversky_kernels.backends.cpu import harvest
from tversky_kernels.backends.cpu.buffers import empty, scratch
from tversky_kernels.backends.cpu.columns import (
    GROUP,
    LANES,
    LINE_WORDS,
    PLANES,
    TILE,
    TILE_WORDS,
    VECTORS,
    Batch,
    Tally,
    add_up,
    batches,
    column_shape,
    depth_for,
    lacking_at,
    store_scores,
    transposed,
)
from tversky_kernels.backends.cpu.harvest import DONE, PLACE, Basket, Goal, bar_of, keep, least_common, may_go_on
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import (
    Matrix,
    elements,
    in_halves,
    load,
    load_run,
    piece,
    prefetch,
    store_run,
    zeros,
)
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.team import Team, groups, inlined, routine, share
from tversky_kernels.backends.cpu.simd.tiles import any_bit, nonzero_lanes, trailing_zeros, true_lanes
from tversky_kernels.core.bits import Bits
from tversky_kernels.core.values import TopK

SAMPLE_BITS = 1 << 21  # of the vectors from which the positions' rarity is judged
LONGEST_STRIPE = 16  # tiles in a row that go to one worker
ALIVE = PLANES * TILE_WORDS  # where in a worker's scratch the surviving targets go


class Index(NamedTuple):
    columns: Tensor  # as int64, which a file puts first, where it can be aligned
    order: Tensor  # int32 [M]: the target in each slot
    counts: Tensor  # int32 [M]: by slot, ascending
    rank: Tensor  # int32 [positions, with the padding of the last word]


def build_index(library: Bits) -> Index:
    counts, order = library.counts.sort(stable=True)
    step = max(1, len(library) * library.n_bits // SAMPLE_BITS)
    sample = Bits(library.words[::step], library.counts[::step], 64 * library.words.shape[1])
    rank = sample.unpack().sum(0, dtype=torch.int32).argsort(stable=True).argsort().int()
    return Index(transposed(library, order.int(), rank).view(torch.int64), order.int(), counts, rank)


def fits(index: Index, library: Bits) -> bool:
    (columns, words), per_target = column_shape(library), (library.counts.shape, torch.int32)
    needed = [((columns, words // 2), torch.int64), per_target, per_target, ((columns - 1,), torch.int32)]
    return [(x.shape, x.dtype) for x in index] == needed


@Kernel
@routine
def _by_slot(team: Team, out: Matrix, flags: Matrix, order: Matrix) -> None:
    """A bit for each slot, from a byte for each target."""
    for word in share(team, out.columns):
        bits = 0
        for bit in range(min(32, order.columns - 32 * word)):
            bits |= elements(flags)[min(max(elements(order)[32 * word + bit], 0), flags.columns - 1)] << bit
        elements(out)[word] = bits


@inlined
def _middle_tile(spans: Matrix, counts: Matrix) -> int:
    """The tile of targets as large as the average query. The best ones tend to be there, and raise the bar early."""
    total, low, high = 0, 0, groups(counts.columns, TILE) - 1
    for i in range(spans.rows):
        total += elements(spans)[2 * i + 1]
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if elements(counts)[middle * TILE] * spans.rows < total else (low, middle - 1)
    return low


class Division(NamedTuple):
    parts: int  # of the targets, each with a worker and a set of heaps. With one, the workers split the queries
    first_slot: int  # of the batch's first query, in a search for each pair once
    masked: int


class Query(NamedTuple):
    row: int
    heap: int
    start: int  # in `ranks`
    ones: int
    first_slot: int  # the targets before it are not wanted


class Route(NamedTuple):
    """The tiles of one part come in stripes, from `first` on and round again."""

    part: int
    parts: int
    stripe: int
    first: int
    tiles: int


@inlined
def _tile_at(step: int, route: Route) -> int:
    """The last steps may have none, which gives −1."""
    turn = (step // route.stripe * route.parts + route.part) * route.stripe + step % route.stripe
    return (route.first + turn) % route.tiles if turn < route.tiles else -1


@inlined
def _fetch(columns: Matrix, tile: int, ranks: Matrix, query: Query, lacking: int, turn: int, turns: int) -> None:
    """Many queries read nearly every column between them, and take turns at fetching. A few fetch their own."""
    if turns * query.ones > columns.rows:
        for column in range(turn, columns.rows, turns):
            for word in range(0, TILE_WORDS, LINE_WORDS):
                prefetch(columns, column * columns.columns + tile * TILE_WORDS + word, 2)
    else:
        likely = groups(lacking + GROUP, 2 * GROUP) * 2 * GROUP  # to be read before every count has overflowed
        for at in range(query.start, query.start + min(query.ones, likely)):
            for word in range(0, TILE_WORDS, LINE_WORDS):
                prefetch(columns, elements(ranks)[at] * columns.columns + tile * TILE_WORDS + word, 1)


@inlined
def _most_lacking(basket: Basket, query: Query, counts: Matrix, tile: int, w: Weighting) -> int:
    """How many of the query's ones a target of this tile may lack. It is negative if none can be kept."""
    last = min(tile * TILE + TILE, counts.columns) - 1
    fewest, most = elements(counts)[tile * TILE], elements(counts)[last]
    base, slope = least_common(w, bar_of(basket, query.heap), query.ones, most)
    needed = np.ceil(max(0.0, base + min(slope * fewest, slope * most)))
    return query.ones - int(needed) if needed <= min(query.ones, most) and last >= query.first_slot else -1


@inlined
def _keep_alive(
    basket: Basket, query: Query, tally: Tally, alive: Any, scores: Matrix, index: Any, tile: int, w: Weighting
) -> int:
    """Score the targets that are left, a vector at a time. It returns how many it scored."""
    (order, counts), words, scored = index, nonzero_lanes(alive), 0
    store_run(tally.planes, ALIVE, alive)
    while words:
        word, words = trailing_zeros(words), words & (words - 1)
        for lane in range(32 * word, 32 * word + 32, LANES):
            slot, left = tile * TILE + lane, elements(tally.planes)[ALIVE + word] >> (lane & 31) & (1 << LANES) - 1
            if left and slot < order.columns:
                store_scores(scores, 0, 0, lacking_at(tally, lane), query.ones, load(counts, 0, slot), 0, w)
                left, scored = left & ~true_lanes(load_run(scores, 0, 1) < bar_of(basket, query.heap)), scored + LANES
                while left:
                    k, left = trailing_zeros(left), left & (left - 1)
                    if query.first_slot <= slot + k < order.columns:
                        keep(basket, query.heap, query.row, elements(order)[slot + k], elements(scores)[k])
    return scored


@Kernel
@routine
def _scan(
    team: Team,
    values: Matrix,
    keys: Matrix,
    progress: Matrix,
    goal: Goal,
    all_planes: Matrix,
    scores: Matrix,
    ranks: Matrix,
    spans: Matrix,
    rows: Matrix,
    wide_columns: Matrix,
    order: Matrix,
    counts: Matrix,
    eligible: Matrix,
    division: Division,
    w: Weighting,
) -> None:
    """A worker takes all its queries through one tile, which stays in cache, and then through the next."""
    workers, parts, columns = progress.rows, division.parts, in_halves(wide_columns)
    tiles, first_tile = groups(order.columns, TILE), _middle_tile(spans, counts)
    stripe = min(LONGEST_STRIPE, groups(tiles, 8 * parts))
    for worker in share(team, workers):
        basket = Basket(values, keys, piece(progress, worker, workers), worker, goal)
        planes, own_scores = piece(all_planes, worker, workers), piece(scores, worker, workers)
        part, first_query, apart = worker % parts, worker // parts, workers // parts
        queries, steps, work = groups(spans.rows - first_query, apart), groups(tiles, stripe * parts) * stripe, 0
        route = Route(part, parts, stripe, first_tile, tiles)
        step, turn = divmod(elements(basket.state)[PLACE], queries)
        while step < steps and may_go_on(basket, work, TILE):
            tile, ahead = _tile_at(step, route), _tile_at(step + 1, route)
            while tile >= 0 and turn < queries and may_go_on(basket, work, TILE):
                i, turn, work = first_query + turn * apart, turn + 1, work + 1
                start, ones = elements(spans)[2 * i], elements(spans)[2 * i + 1]
                first_slot = division.first_slot + i if goal.once else 0
                query = Query(elements(rows)[i], part * spans.rows + i, start, ones, first_slot)
                lacking = _most_lacking(basket, query, counts, tile, w)
                if lacking < 0:
                    continue
                _fetch(columns, ahead, ranks, query, lacking, turn - 1, queries)
                depth, word = depth_for(lacking), tile * TILE_WORDS
                tally = Tally(planes, depth, (1 << depth) - 1 - lacking)
                alive = load_run(eligible, word, VECTORS) if division.masked else ~zeros(columns, 1, VECTORS)
                alive, work = add_up(tally, alive, columns, word, ranks, start, ones), work + ones
                if any_bit(alive):
                    work += _keep_alive(basket, query, tally, alive, own_scores, (order, counts), tile, w)
            if tile < 0 or turn == queries:
                step, turn = step + 1, 0
        elements(basket.state)[PLACE], elements(basket.state)[DONE] = step * queries + turn, step >= steps


class Scan:
    def __init__(self, whole: Comparison, index: Index, wanted: Wanted) -> None:
        self.whole, self.index, self.wanted = whole, index, wanted
        queries, self.targets = len(whole.u), len(whole.v)
        self.threads = threads = threads_for(queries * self.targets)
        self.scratch = empty((threads, ALIVE + TILE_WORDS), torch.int32), scratch((threads, 32), np.float32)
        self.rows = index.order.numpy() if wanted.once else np.arange(queries, dtype=np.int32)
        self.eligible = index.rank  # any tensor of its dtype, where there is no mask
        if wanted.where is not None:
            self.eligible = scratch(column_shape(whole.v)[1:], np.int32)
            _by_slot(threads, self.eligible, wanted.where.view(torch.uint8), index.order)

    def _parts(self, batch: Batch, k: int) -> int:
        """Splitting the targets reads them once, but takes enough of them, and heaps for each part."""
        many = self.targets >= 32 * TILE * self.threads and k <= TILE
        return self.threads if many or batch.size < self.threads else 1

    def _launch(self, batch: Batch, parts: int) -> harvest.Launch:
        index, division = self.index, Division(parts, batch.start, int(self.wanted.where is not None))
        targets = index.columns, index.order, index.counts, self.eligible
        rest = *self.scratch, batch.ranks, batch.spans, batch.rows, *targets, division, self.whole.weighting
        return lambda *harvested: _scan(self.threads, *harvested, *rest)

    def topk(self, k: int) -> TopK:
        found = []
        for batch in batches(self.whole.u, self.rows, self.index.rank):
            parts = self._parts(batch, k)
            found.append(harvest.best(self._launch(batch, parts), self.threads, batch.size, parts, k, self.wanted))
        return found[0] if len(found) == 1 else TopK(*map(torch.cat, zip(*found, strict=True)))

    def search(self) -> Found:
        every_batch = batches(self.whole.u, self.rows, self.index.rank)
        launches = (self._launch(batch, self._parts(batch, 0)) for batch in every_batch)
        return harvest.every(launches, self.threads, TILE, self.wanted)
