"""The binary model on the CPU: popcount in register tiles for all pairs, and a pruned scan for searches.

Kernels take the packed words as 32-bit halves, so that a vector of counts has as many lanes as one of scores.
"""

import torch
from torch import Tensor

from tversky_kernels.backends.binary import Comparison, Engine, Found, Weighting
from tversky_kernels.backends.cpu import scan
from tversky_kernels.backends.cpu.buffers import empty
from tversky_kernels.backends.cpu.elementwise import SPAN
from tversky_kernels.backends.cpu.ranking import empty_heaps, in_order
from tversky_kernels.backends.cpu.reductions import POPCOUNT, TILE_COLUMNS, TILE_ROWS, make_pair_sums
from tversky_kernels.backends.cpu.settings import PROJECTION, UNUSED, f
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, elements, lanes, load, load_block, store, zeros
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.team import Team, groups, routine, share
from tversky_kernels.backends.cpu.simd.tiles import first, lane_sums, lanes_of_bits, to_double, where
from tversky_kernels.core.bits import Bits
from tversky_kernels.core.values import TopK

FIRST_ROOM = 1 << 18  # hits for each thread; a search that finds more runs again with room for them all


@Kernel
@routine
def _count(team: Team, out: Matrix, words: Matrix) -> None:
    for i in share(team, words.rows):
        elements(out)[i] = scan.shared_bits(words, i, words, i)


@Kernel
@routine
def _finish(team: Team, out: Matrix, shared: Matrix, u_counts: Matrix, v_counts: Matrix, w: Weighting) -> None:
    spans = groups(out.columns, SPAN)
    for unit in share(team, out.rows * spans):
        i, start = unit // spans, unit % spans * SPAN
        for j in range(start, min(start + SPAN, out.columns), lanes(shared)):
            common = to_double(load(shared, i, j))
            measured = common, elements(u_counts)[i] - common, to_double(load(v_counts, 0, j)) - common
            store(out, i, j, f.score(measured, w.model, w))


@Kernel
@routine
def _weighted(team: Team, out: Matrix, u: Matrix, v: Matrix, weights: Matrix, w: Weighting) -> None:
    for pair in share(team, u.rows * v.rows):
        j, i = divmod(pair, u.rows)
        common = a_only = b_only = zeros(weights, 1, 4)
        for word in range(u.columns):
            x, y = elements(u)[i * u.columns + word], elements(v)[j * v.columns + word]
            for bit in range(0, 32 if x | y else 0, 4 * lanes(weights)):
                weight = load_block(weights, 0, 32 * word + bit, 1, 4)
                common = where(lanes_of_bits((x & y) >> bit, weight), common + weight, common)
                a_only = where(lanes_of_bits((x & ~y) >> bit, weight), a_only + weight, a_only)
                b_only = where(lanes_of_bits((y & ~x) >> bit, weight), b_only + weight, b_only)
        measured = lane_sums(lane_sums(common)), lane_sums(lane_sums(a_only)), lane_sums(lane_sums(b_only))
        elements(out)[i * out.columns + j] = first(f.score(measured, w.model, w))


_sketch = Kernel(scan.sketch)
_shared = {rows: Kernel(make_pair_sums(POPCOUNT, rows, TILE_COLUMNS)) for rows in (1, TILE_ROWS)}


def _halves(bits: Bits) -> Tensor:
    return bits.words.view(torch.int32)


def _scanned(bits: Bits) -> tuple[Tensor, Tensor, Tensor]:
    if "sketches" not in bits.cache:
        sketches = empty((scan.SKETCH_WORDS, len(bits)), torch.int32)
        _sketch(threads_for(bits.words.numel()), sketches, _halves(bits))
        bits.cache["sketches"] = sketches
    return _halves(bits), bits.counts, bits.cache["sketches"]


def _division(u: Bits, v: Bits) -> tuple[int, int]:
    """The number of threads, and whether they split the targets rather than the queries."""
    threads = threads_for(len(u) * len(v))
    return threads, int(len(u) < 8 * threads)


class CpuEngine(Engine):
    def count(self, out: Tensor, words: Tensor) -> None:
        _count(threads_for(words.numel()), out, words.view(torch.int32))

    def held_per_vector(self, comparison: Comparison) -> int:
        return 1

    def block(self, comparison: Comparison) -> Tensor:
        u, v, weighting, weights = comparison
        out, threads = empty((len(u), len(v)), torch.float32), threads_for(u.words.numel() * len(v))
        if weights is not None:
            _weighted(threads, out, _halves(u), _halves(v), weights, weighting)
            return out
        shared = out.view(torch.int32)
        _shared[1 if len(u) == 1 else TILE_ROWS](threads, 1, shared, _halves(u), _halves(v), PROJECTION, UNUSED)
        _finish(threads, out, shared, u.counts, v.counts, weighting)
        return out

    def topk(self, whole: Comparison, k: int) -> TopK:
        u, v, weighting, weights = whole
        if weights is not None:
            return super().topk(whole, k)
        threads, split = _division(u, v)
        heaps = empty_heaps(len(u) * (threads if split else 1), k, torch.float32)
        scan.scan_kernel(True)(threads, *heaps, None, *_scanned(u), *_scanned(v), 0.0, split, weighting)
        return in_order(*heaps, len(u))

    def search(self, whole: Comparison, least: float) -> Found:
        u, v, weighting, weights = whole
        if weights is not None:
            return super().search(whole, least)
        (threads, split), room = _division(u, v), min(len(u) * len(v), FIRST_ROOM)
        while True:
            values, pairs = empty((threads, room), torch.float32), empty((threads, room), torch.int64)
            found = pairs.new_zeros(threads)
            scan.scan_kernel(False)(threads, values, pairs, found, *_scanned(u), *_scanned(v), least, split, weighting)
            counts = found.tolist()
            if max(counts) <= room:
                break
            room = max(counts)
        return Found._make(torch.cat([rows[i, :count] for i, count in enumerate(counts)]) for rows in (pairs, values))
