"""Top-k and threshold search over packed bits, reading as little of each target as will rule it out.

A vector's sketch is its words XORed into 256 bits. Folding can only hide differences, so with h the distance between
two sketches, |u ∩ v| ≤ (|u| + |v| − h)/2, and also ≤ |u| and ≤ |v|. Where a score cannot fall as |u ∩ v| grows,
"score ≥ t" is a linear test on |u ∩ v| and |v|, and a target that fails it on the bound is never read.
"""

from functools import cache
from typing import Any

import numpy as np

from tversky_kernels.backends.binary import Weighting
from tversky_kernels.backends.cpu.ranking import push
from tversky_kernels.backends.cpu.settings import f
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, elements, lanes, load, load_block, zeros
from tversky_kernels.backends.cpu.simd.team import Team, inlined, routine, share
from tversky_kernels.backends.cpu.simd.tiles import (
    VECTOR_BYTES,
    across,
    first,
    lane_sums,
    minimum,
    popcount,
    to_double,
    to_single,
    trailing_zeros,
    true_lanes,
)

SKETCH_WORDS = 8  # of 32 bits
LANES = VECTOR_BYTES // 4
BLOCK = 1024  # targets that stay in cache while the queries pass
SLACK = 1e-5  # far above the rounding of the float32 test, relative to its largest term


@routine
def sketch(team: Team, out: Matrix, words: Matrix) -> None:
    """out[w, j] is word w of vector j's sketch."""
    for j in share(team, words.rows):
        for w in range(SKETCH_WORDS):
            folded = 0
            for k in range(w, words.columns, SKETCH_WORDS):
                folded ^= elements(words)[j * words.columns + k]
            elements(out)[w * out.columns + j] = folded


@routine
def _linear_test(w: Weighting, least: float, count: int, n_bits: int) -> tuple[float, float, float]:
    """(p, q, r) such that score ≥ least implies p·|u ∩ v| − q·|v| ≥ r, with p ≥ 0. Zeros rule nothing out."""
    size = n_bits * (abs(w.theta) + abs(w.alpha) + abs(w.beta))
    if w.model == f.CONTRAST:
        p, q, r, size = w.theta + w.alpha + w.beta, w.beta, least + w.alpha * count, size + abs(least)
    elif least > 0 and min(w.theta, w.alpha, w.beta) >= 0:
        p, q, r = w.theta + least * (w.alpha + w.beta - w.theta), least * w.beta, least * w.alpha * count
        size *= 1 + least
    else:
        return 0.0, 0.0, 0.0
    if p >= 0 and 1e-30 < size < np.inf:
        return p / size, q / size, r / size - SLACK
    return 0.0, 0.0, 0.0


@inlined
def shared_bits(u: Matrix, i: int, v: Matrix, j: int) -> int:
    total = zeros(u, 1, 1)
    for k in range(0, u.columns, lanes(u)):
        total += popcount(load(u, i, k) & load(v, j, k))
    return first(lane_sums(total))


@inlined
def _is_crowded(lanes_left: int) -> bool:
    """With more than three targets left, counting a whole vector of them at once is faster."""
    for _ in range(3):
        lanes_left &= lanes_left - 1
    return lanes_left != 0


@inlined
def _shared_with_each(u: Matrix, i: int, v: Matrix, start: int) -> Any:
    total = zeros(u, 1, LANES)
    for k in range(0, u.columns, LANES):
        total += popcount(load(u, i, k) & across(load_block(v, start, k, LANES, 1)))
    return lane_sums(total)


@cache
def scan_kernel(ranked: bool) -> Kernel:
    @routine
    def scan(
        team: Team,
        values: Matrix,
        keys: Matrix,
        found: Matrix,
        u: Matrix,
        u_counts: Matrix,
        u_sketches: Matrix,
        v: Matrix,
        v_counts: Matrix,
        v_sketches: Matrix,
        least: float,
        split_targets: int,
        w: Weighting,
    ) -> None:
        """Ranked: `values` and `keys` are heaps, a set for each thread if they split the targets.

        Otherwise each thread fills its own row of them, and counts in `found` even the hits that do not fit.
        """
        queries = range(u.rows) if split_targets else share(team, u.rows)
        targets = share(team, v.rows) if split_targets else range(v.rows)
        hits, n_bits = 0, 32 * v.columns
        for start in range(targets.start, targets.stop, BLOCK):
            stop = min(start + BLOCK, targets.stop)
            for i in queries:
                heap, count = team.member * split_targets * u.rows + i, elements(u_counts)[i]
                bar = elements(values)[heap * values.columns] if ranked else least
                p, q, r = _linear_test(w, float(bar), count, n_bits)
                for base in range(start, stop, LANES):
                    distance, counts = zeros(v, 1, 1), to_single(load(v_counts, 0, base))
                    for word in range(SKETCH_WORDS):
                        distance += popcount(load(v_sketches, word, base) ^ elements(u_sketches)[word * u.rows + i])
                    most = minimum(minimum(counts, count), 0.5 * (counts + count - to_single(distance)))
                    open_lanes = true_lanes(r <= p * most - q * counts) & ((1 << min(LANES, stop - base)) - 1)
                    # The first query brings the block into cache, which goes fastest row by row.
                    if i != queries.start and _is_crowded(open_lanes):
                        open_lanes &= true_lanes(r <= p * to_single(_shared_with_each(u, i, v, base)) - q * counts)
                    while open_lanes:
                        j, open_lanes = base + trailing_zeros(open_lanes), open_lanes & (open_lanes - 1)
                        common, other = shared_bits(u, i, v, j), elements(v_counts)[j]
                        if p * common - q * other < r:
                            continue
                        zero = to_double(lane_sums(zeros(v, 1, 1)))
                        measured = zero + common, zero + (count - common), zero + (other - common)
                        score = first(f.score(measured, w.model, w))
                        if ranked:
                            push(values, keys, heap, np.float32(score), j)
                        elif np.float32(score) >= least:
                            if hits < keys.columns:
                                slot = team.member * keys.columns + hits
                                elements(values)[slot], elements(keys)[slot] = score, i * v.rows + j
                            hits += 1
        if not ranked:
            elements(found)[team.member] = hits

    return Kernel(scan)
