"""Scores of packed vectors with a weight for each position, in float64.

Many queries look `common` up four positions at a time, in tables of a few targets' sums for the 16 values of each
nibble, and take the two differences from the totals. Where the rounding errors of that could change a float32
score, the pair is summed term by term, so a score never depends on the number of queries.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import Weighting
from tversky_kernels.backends.cpu.buffers import empty
from tversky_kernels.backends.cpu.settings import f
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import (
    Matrix,
    elements,
    lanes,
    load,
    load_block,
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
    as_single,
    first,
    lane_sums,
    lanes_of_bits,
    nonzero_lanes,
    trailing_zeros,
    true_lanes,
    where,
)
from tversky_kernels.core.bits import Bits
from tversky_kernels.core.blocks import slices

VECTORS, LANES = 2, VECTOR_BYTES // 8
WIDTH = VECTORS * LANES  # targets in a table. The tables of one word fit the first cache
TABLES = 16 * 16 * WIDTH
ROWS = 1024  # queries whose sums stay in the second cache
MANY_QUERIES = 8
WORDS_A_CALL = 1 << 25


@routine
def _sums(u: Matrix, i: int, v: Matrix, j: int, weights: Matrix) -> Any:
    common = a_only = b_only = zeros(weights, 1, 4)
    for word in range(u.columns):
        x, y = elements(u)[i * u.columns + word], elements(v)[j * v.columns + word]
        for bit in range(0, 64 if x | y else 0, 4 * lanes(weights)):
            weight = load_block(weights, 0, 64 * word + bit, 1, 4)
            common = where(lanes_of_bits((x & y) >> bit, weight), common + weight, common)
            a_only = where(lanes_of_bits((x & ~y) >> bit, weight), a_only + weight, a_only)
            b_only = where(lanes_of_bits((y & ~x) >> bit, weight), b_only + weight, b_only)
    return lane_sums(lane_sums(common)), lane_sums(lane_sums(a_only)), lane_sums(lane_sums(b_only))


@Kernel
@routine
def _each_pair(team: Team, out: Matrix, u: Matrix, v: Matrix, weights: Matrix, w: Weighting) -> None:
    for pair in share(team, u.rows * v.rows):
        j, i = divmod(pair, u.rows)
        elements(out)[i * out.columns + j] = first(f.score(_sums(u, i, v, j, weights), w.model, w))


@inlined
def _fill_tables(tables: Matrix, words: Matrix, word: int, weights: Matrix) -> None:
    """tables[nibble, value, target]: the weight of the positions that both the value and the target have."""
    zero = zeros(tables, 1, VECTORS)
    for nibble in range(16):
        store_run(tables, 16 * nibble * WIDTH, zero)
        for bit in range(4):
            position = 64 * word + 4 * nibble + bit
            having = nonzero_lanes(load_run(words, 0, VECTORS) & 1 << 4 * nibble + bit)
            weight = elements(weights)[position] if position < weights.columns else 0.0
            added = where(lanes_of_bits(having, zero), zero + weight, zero)
            for value in range(16 * nibble, 16 * nibble + (1 << bit)):
                store_run(tables, (value + (1 << bit)) * WIDTH, load_run(tables, value * WIDTH, VECTORS) + added)


@inlined
def _entry(tables: Matrix, x: int, nibble: int) -> Any:
    return load_run(tables, (16 * nibble + (x >> 4 * nibble & 15)) * WIDTH, VECTORS)


@inlined
def _looked_up(tables: Matrix, x: int, nibble: int) -> Any:
    """The sum for four nibbles of x."""
    low = _entry(tables, x, nibble) + _entry(tables, x, nibble + 1)
    return low + (_entry(tables, x, nibble + 2) + _entry(tables, x, nibble + 3))


@inlined
def _erring(common: Any, size: float, others: Any, error: float, w: Weighting) -> Any:
    """The float32 score if all three sums erred the same way, by this share of their totals."""
    a_only, b_only = size - np.sign(w.alpha) * error * size - common, others - np.sign(w.beta) * error * others - common
    return as_single(f.score((common + np.sign(w.theta) * error * common, a_only, b_only), w.model, w))


@Kernel
@routine
def _by_tables(
    team: Team,
    out: Matrix,
    scratch: Matrix,
    gathered: Matrix,
    u: Matrix,
    u_by_word: Matrix,
    v: Matrix,
    weights: Matrix,
    first_target: int,
    targets: int,
    w: Weighting,
) -> None:
    """`u_by_word` is u transposed, with one more query that has every position, to give the targets' totals."""
    tables, words = piece(scratch, team.member, scratch.rows), piece(gathered, team.member, gathered.rows)
    totals, error = TABLES + (u.rows + 1) * WIDTH, (2 * u.columns + 32) * 2.0**-50
    for i in range(u.rows):
        elements(tables)[totals + i] = first(_sums(u, i, u, i, weights)[0])
    for unit in share(team, groups(targets, WIDTH)):
        start = first_target + unit * WIDTH
        for i in range(u.rows + 1):
            store_run(tables, TABLES + i * WIDTH, zeros(tables, 1, VECTORS))
        for word in range(u.columns):
            for target in range(WIDTH):
                elements(words)[target] = elements(v)[min(start + target, v.rows - 1) * v.columns + word]
            _fill_tables(tables, words, word, weights)
            for i in range(u.rows + 1):
                x = elements(u_by_word)[word * u_by_word.columns + i]
                low = _looked_up(tables, x, 0) + _looked_up(tables, x, 4)
                high = _looked_up(tables, x, 8) + _looked_up(tables, x, 12)
                store_run(tables, TABLES + i * WIDTH, load_run(tables, TABLES + i * WIDTH, VECTORS) + (low + high))
        for i in range(u.rows):
            for lane in range(0, min(WIDTH, v.rows - start), LANES):
                common, size = load(tables, 0, TABLES + i * WIDTH + lane), elements(tables)[totals + i]
                others = load(tables, 0, TABLES + u.rows * WIDTH + lane)
                low, high = _erring(common, size, others, -error, w), _erring(common, size, others, error, w)
                store(out, i, start + lane, low)
                unsure = true_lanes(low == high) ^ (1 << LANES) - 1
                while unsure:
                    j, unsure = start + lane + trailing_zeros(unsure), unsure & (unsure - 1)
                    if j < v.rows:
                        elements(out)[i * out.columns + j] = first(f.score(_sums(u, i, v, j, weights), w.model, w))


def fill_scores(out: Tensor, u: Bits, v: Bits, weights: Tensor, weighting: Weighting) -> None:
    threads, x, y = threads_for(u.words.numel() * len(v)), u.words, v.words
    if len(u) < MANY_QUERIES:
        for i in slices(len(u), 1):
            for j in slices(len(v), WORDS_A_CALL // x.shape[1]):
                _each_pair(threads, out[i, j], x[i], y[j], weights, weighting)
        return
    most = min(len(u), ROWS)
    scratch = empty((threads, TABLES + 2 * (most + 1) * WIDTH), torch.float64), empty((threads, WIDTH), torch.int64)
    for i in slices(len(u), ROWS):
        by_word = torch.nn.functional.pad(x[i].T, (0, 1), value=-1).contiguous()
        for j in slices(-(-len(v) // WIDTH), max(threads, 4 * WORDS_A_CALL // (WIDTH * x[i].numel()))):
            span = j.start * WIDTH, (j.stop - j.start) * WIDTH
            _by_tables(threads, out[i], *scratch, x[i], by_word, y, weights, *span, weighting)
