"""Packed vectors stored by position, and counting what a query shares with a whole tile of them at once.

    columns[rank[p], t // 32], bit t % 32  =  1 if the target in slot t lacks position p

A query reads only the columns of its own ones, and adds them up in bit planes: plane d holds bit d of each target's
a_only. Positions are ranked rarest first, because those rule most targets out. One last column of zeros pads a query.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import Weighting
from tversky_kernels.backends.cpu.buffers import empty, scratch
from tversky_kernels.backends.cpu.settings import f
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import (
    Matrix,
    elements,
    lanes,
    load,
    load_run,
    piece,
    store,
    store_run,
    zeros,
)
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.team import Team, groups, inlined, routine, share
from tversky_kernels.backends.cpu.simd.tiles import (
    VECTOR_BYTES,
    any_bit,
    first,
    lane_sums,
    lanes_of_bits,
    majority,
    parity,
    popcount,
    to_double,
    to_single,
    trailing_zeros,
    where,
)
from tversky_kernels.core.bits import Bits
from tversky_kernels.core.blocks import slices
from tversky_kernels.core.room import spilled

LANES = VECTOR_BYTES // 4
VECTORS = 4
TILE_WORDS = VECTORS * LANES
TILE = 32 * TILE_WORDS  # targets that are counted at once
LINE_WORDS, WIDEST_TILE = 16, 2048  # the layout is the same on every processor
GROUP = 8  # columns that are added at once
PLANES = 26  # enough for 2²⁴ positions
LISTED = 1 << 19  # the ones of a batch of queries
WORDS_A_CALL = 1 << 25


class Batch(NamedTuple):
    """Queries as lists of columns."""

    start: int
    size: int
    rows: Tensor  # which vector each query is
    ranks: Tensor  # of each query's ones, ascending and padded to whole groups
    spans: Tensor  # int32 [queries, 2]: where in `ranks` a query starts, and how many ones it has


class Tally(NamedTuple):
    """A count for each target of a tile, which starts at `bias`, in `depth` planes."""

    planes: Matrix
    depth: int
    bias: int


def column_shape(library: Bits) -> tuple[int, int]:
    """A column is an odd number of cache lines long, so that a tile's columns spread over all of a cache's sets."""
    return 64 * library.words.shape[1] + 1, -(-len(library) // WIDEST_TILE) * WIDEST_TILE // 32 + LINE_WORDS


@inlined
def _flip(square: Matrix, start: int) -> None:
    """In each lane of 32 vectors, transpose the 32 × 32 bits."""
    distance, mask = 16, 0xFFFF
    while distance:
        for k in range(16):
            low = start + (k + (k & -distance)) * LANES
            x, y = load_run(square, low, 1), load_run(square, low + distance * LANES, 1)
            swapped = (x >> distance ^ y) & mask
            store_run(square, low, x ^ swapped << distance)
            store_run(square, low + distance * LANES, y ^ swapped)
        distance >>= 1
        mask ^= mask << distance


@Kernel
@routine
def _transpose(
    team: Team, out: Matrix, squares: Matrix, words: Matrix, order: Matrix, rank: Matrix, first: int, last: int
) -> None:
    """Fill the lines from `first` to `last` of every column."""
    square, size = team.member * squares.columns, 32 * LANES
    for line in share(team, last - first):
        start = (first + line) * LINE_WORDS
        for word in range(0, words.columns, LANES):
            for part in range(LINE_WORDS):
                for k in range(32):
                    slot, row = 32 * (start + part) + k, zeros(words, 1, 1)
                    if slot < order.columns:
                        row = load(words, elements(order)[slot], word)
                    store_run(squares, square + part * size + k * LANES, ~row)
                _flip(squares, square + part * size)
            for p in range(32 * min(LANES, words.columns - word)):
                to = elements(rank)[32 * word + p] * out.columns + start
                for part in range(LINE_WORDS):
                    elements(out)[to + part] = elements(squares)[square + part * size + p % 32 * LANES + p // 32]


def transposed(library: Bits, order: Tensor, rank: Tensor) -> Tensor:
    shape = column_shape(library)
    if (out := spilled(shape, torch.int32, library.device)) is None:
        out = empty(shape, torch.int32)
    out[-1] = 0
    threads = threads_for(library.words.numel())
    squares = empty((threads, LINE_WORDS * 32 * LANES), torch.int32)
    for lines in slices(shape[1] // LINE_WORDS, max(threads, WORDS_A_CALL // (LINE_WORDS * shape[0]))):
        _transpose(threads, out, squares, library.words.view(torch.int32), order, rank, lines.start, lines.stop)
    return out


@inlined
def ones_in(words: Matrix, row: int) -> int:
    total = zeros(words, 1, 1)
    for k in range(0, words.columns, lanes(words)):
        total += popcount(load(words, row, k))
    return first(lane_sums(total))


@Kernel
@routine
def _list(team: Team, ranks: Matrix, spans: Matrix, marks: Matrix, u: Matrix, rows: Matrix, rank: Matrix) -> None:
    """List as many of the rows as fit. The last entry of `spans` says how many."""
    own, listed, start = elements(piece(marks, team.member, marks.rows)), 0, 0
    while listed < rows.columns and start + rank.columns + GROUP <= ranks.columns:
        row = min(max(elements(rows)[listed], 0), u.rows - 1)
        count = ones_in(u, row)
        stop = start + groups(count, GROUP) * GROUP
        if listed // 16 % team.size == team.member:
            elements(spans)[2 * listed], elements(spans)[2 * listed + 1] = start, count
            for word in range(u.columns):
                own[word] = 0
            for word in range(u.columns):
                ones = elements(u)[row * u.columns + word]
                while ones:
                    place = min(max(elements(rank)[64 * word + trailing_zeros(ones)], 0), rank.columns - 1)
                    own[place >> 6], ones = own[place >> 6] | 1 << (place & 63), ones & (ones - 1)
            for word in range(u.columns):
                ones = own[word]
                while ones:
                    elements(ranks)[start] = 64 * word + trailing_zeros(ones)
                    start, ones = start + 1, ones & (ones - 1)
            for at in range(start, stop):
                elements(ranks)[at] = rank.columns
        listed, start = listed + 1, stop
    if team.member == 0:
        elements(spans)[2 * spans.rows - 1] = listed


def batches(u: Bits, rows: np.ndarray, rank: Tensor) -> Iterator[Batch]:
    """The vectors of u that `rows` names, a batch at a time. Each batch overwrites the one before."""
    longest, most = rank.numel() + GROUP, min(len(rows), LISTED // GROUP)
    ranks, spans = scratch((min(longest * len(rows), longest + LISTED),), np.int32), np.empty((most + 1, 2), np.int32)
    threads = threads_for(256 * most)
    marks, start = scratch((threads, u.words.shape[1] + 8), np.int64), 0
    while start < len(rows):
        offered = torch.from_numpy(rows[start : start + most])
        _list(threads, ranks, torch.from_numpy(spans), marks, u.words, offered, rank)
        size = spans.item(-1)
        yield Batch(start, size, offered, ranks, torch.from_numpy(spans[:size]))
        start += size


@inlined
def depth_for(most: int) -> int:
    """The planes that count to `most`."""
    depth = 4
    while most >> depth:
        depth += 1
    return depth


@inlined
def _add_two(total: Any, columns: Matrix, word: int, ranks: Matrix, at: int) -> Any:
    x = load_run(columns, elements(ranks)[at] * columns.columns + word, VECTORS)
    y = load_run(columns, elements(ranks)[at + 1] * columns.columns + word, VECTORS)
    return parity(total, x, y), majority(total, x, y)


@inlined
def _add_four(ones: Any, twos: Any, columns: Matrix, word: int, ranks: Matrix, at: int) -> Any:
    ones, x = _add_two(ones, columns, word, ranks, at)
    ones, y = _add_two(ones, columns, word, ranks, at + 2)
    return ones, parity(twos, x, y), majority(twos, x, y)


@inlined
def _add_eight(ones: Any, twos: Any, fours: Any, columns: Matrix, word: int, ranks: Matrix, at: int) -> Any:
    ones, twos, x = _add_four(ones, twos, columns, word, ranks, at)
    ones, twos, y = _add_four(ones, twos, columns, word, ranks, at + 4)
    return ones, twos, parity(fours, x, y), majority(fours, x, y)


@inlined
def add_up(tally: Tally, alive: Any, columns: Matrix, word: int, ranks: Matrix, start: int, count: int) -> Any:
    """Count what each target lacks, and return those of `alive` whose count never overflows the planes."""
    planes, depth, bias = tally
    zero = zeros(columns, 1, VECTORS)
    ones, twos, fours = zero ^ -(bias & 1), zero ^ -(bias >> 1 & 1), zero ^ -(bias >> 2 & 1)
    eights = zero ^ -(bias >> 3 & 1)
    for plane in range(4, depth):
        store_run(planes, plane * TILE_WORDS, zero ^ -(bias >> plane & 1))
    for at in range(start, start + count, 2 * GROUP):
        ones, twos, fours, x = _add_eight(ones, twos, fours, columns, word, ranks, at)
        y = zero
        if at + GROUP < start + count:
            ones, twos, fours, y = _add_eight(ones, twos, fours, columns, word, ranks, at + GROUP)
        eights, carry = parity(eights, x, y), majority(eights, x, y)
        for plane in range(4, depth):
            held = load_run(planes, plane * TILE_WORDS, VECTORS)
            store_run(planes, plane * TILE_WORDS, held ^ carry)
            carry = carry & held
        alive = alive & ~carry
        if not any_bit(alive):
            return alive
    store_run(planes, 0, ones)
    store_run(planes, TILE_WORDS, twos)
    store_run(planes, 2 * TILE_WORDS, fours)
    store_run(planes, 3 * TILE_WORDS, eights)
    return alive


@inlined
def lacking_at(tally: Tally, lane: int) -> Any:
    """The counts of a vector of targets, from the tile's `lane` on."""
    planes, depth, bias = tally
    lacking = zeros(planes, 1, 1)
    for plane in range(depth - 1, -1, -1):
        bits, lacking = elements(planes)[plane * TILE_WORDS + (lane >> 5)] >> (lane & 31), lacking + lacking
        lacking = where(lanes_of_bits(bits, lacking), lacking + 1, lacking)
    return lacking - bias


@inlined
def _scores(a_only: Any, count: int, others: Any, w: Weighting) -> Any:
    common = count - a_only
    return f.score((common, a_only, others - common), w.model, w)


@inlined
def store_scores(out: Matrix, i: int, j: int, a_only: Any, count: int, others: Any, single: int, w: Weighting) -> None:
    """From integers: a query has `count` ones, and a vector of targets have `others`."""
    if single:
        store(out, i, j, _scores(to_single(a_only), count, to_single(others), w))
    else:
        store(out, i, j, _scores(to_double(a_only), count, to_double(others), w))


def is_exact_in_single(w: Weighting, n_bits: int) -> int:
    """Then float32 rounds only in the division, to what float64 would round to, and divides three times as fast."""
    steps = [64 * abs(scalar) for scalar in (w.theta, w.alpha, w.beta)]
    return int(all(step.is_integer() for step in steps) and sum(steps) * n_bits <= 1 << 24)


@Kernel
@routine
def _all_pairs(
    team: Team,
    out: Matrix,
    all_planes: Matrix,
    ranks: Matrix,
    spans: Matrix,
    columns: Matrix,
    counts: Matrix,
    single: int,
    w: Weighting,
) -> None:
    planes = piece(all_planes, team.member, all_planes.rows)
    for unit in share(team, groups(out.columns, TILE) * out.rows):
        tile, i = divmod(unit, out.rows)
        start, count = elements(spans)[2 * i], elements(spans)[2 * i + 1]
        tally = Tally(planes, depth_for(count), 0)
        add_up(tally, ~zeros(columns, 1, VECTORS), columns, tile * TILE_WORDS, ranks, start, count)
        for lane in range(0, min(TILE, out.columns - tile * TILE), LANES):
            j = tile * TILE + lane
            store_scores(out, i, j, lacking_at(tally, lane), count, load(counts, 0, j), single, w)


def fill_scores(out: Tensor, u: Bits, v: Bits, weighting: Weighting) -> None:
    """out[i, j] for every pair, on columns that are made for this call and leave the targets in their order."""
    order, rank = (torch.arange(size, dtype=torch.int32, device="cpu") for size in (len(v), 64 * v.words.shape[1]))
    columns, threads = transposed(v, order, rank), threads_for(out.numel())
    planes, single = empty((threads, PLANES * TILE_WORDS), torch.int32), is_exact_in_single(weighting, v.n_bits)
    for batch in batches(u, np.arange(len(u), dtype=np.int32), rank):
        for i in slices(batch.size, 64 * WORDS_A_CALL // (v.words.numel() + 32 * len(v))):
            rows = out[batch.start + i.start : batch.start + i.stop]
            _all_pairs(threads, rows, planes, batch.ranks, batch.spans[i], columns, v.counts, single, weighting)
