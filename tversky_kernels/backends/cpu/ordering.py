"""Hits by row and then column: dealt into rows, and each row sorted by the digits of its columns."""

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import COLUMN_BITS, MOST_VECTORS, Found
from tversky_kernels.backends.cpu.buffers import scratch
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, elements, piece
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.team import Team, inlined, routine, share, wait

SHORT_ROW = 24  # hits, up to which insertion is faster
MOST_DIGIT_BITS = 11


@inlined
def _insertion_sort(entries: Matrix, start: int, stop: int) -> None:
    held = elements(entries)
    for last in range(start + 1, stop):
        entry, at = held[last], last
        while at > start and held[at - 1] > entry:
            held[at], at = held[at - 1], at - 1
        held[at] = entry


@inlined
def _deal(out: Matrix, entries: Matrix, start: int, stop: int, places: Matrix, shift: int, bits: int) -> None:
    """One stable pass of a radix sort."""
    place, mask = elements(places), (1 << bits) - 1
    for digit in range(mask + 1):
        place[digit] = 0
    for at in range(start, stop):
        place[elements(entries)[at] >> shift & mask] += 1
    total = start
    for digit in range(mask + 1):
        place[digit], total = total, total + place[digit]
    for at in range(start, stop):
        entry = elements(entries)[at]
        elements(out)[place[entry >> shift & mask]] = entry
        place[entry >> shift & mask] += 1


@Kernel
@routine
def _order(team: Team, columns: Matrix, pairs: Matrix, values: Matrix, ends: Matrix, places: Matrix, bits: int) -> None:
    """`pairs` becomes the rows. An entry is a column above the 32 bits of its value, and `ends` starts as zeros."""
    hits, own = share(team, pairs.columns), elements(piece(ends, team.member, ends.rows))
    for at in hits:
        own[elements(pairs)[at] >> COLUMN_BITS] += 1
    wait(team)
    if team.member == 0:
        total = 0
        for row in range(ends.columns):
            for at in range(row, team.size * ends.columns, ends.columns):
                elements(ends)[at], total = total, total + elements(ends)[at]
    wait(team)
    for at in hits:
        row, column = elements(pairs)[at] >> COLUMN_BITS, elements(pairs)[at] & MOST_VECTORS
        elements(columns)[own[row]] = column << 32 | elements(values)[at] & 0xFFFFFFFF
        own[row] += 1
    wait(team)
    start = 0
    for row in range(ends.columns):
        stop, entries, spare = elements(ends)[(team.size - 1) * ends.columns + row], columns, pairs
        if hits.start <= start < hits.stop:
            if stop - start <= SHORT_ROW:
                _insertion_sort(entries, start, stop)
            else:
                passes = -(-bits // (MOST_DIGIT_BITS if stop - start > 1024 else 7))
                digit = -(-bits // passes)
                for shift in range(32, 32 + bits, digit):
                    _deal(spare, entries, start, stop, piece(places, team.member, places.rows), shift, digit)
                    entries, spare = spare, entries
            for at in range(start, stop):
                entry = elements(entries)[at]
                elements(pairs)[at], elements(columns)[at], elements(values)[at] = row, entry >> 32, entry
        start = stop


def in_order(found: Found, queries: int, targets: int) -> tuple[Tensor, Tensor, Tensor]:
    pairs, values = found
    columns, hits = scratch(pairs.shape, np.int64), pairs.numel()
    if hits:
        threads = min(threads_for(8 * hits), 1 + hits // queries)  # each has a count for every row
        ends = torch.from_numpy(np.zeros((threads, queries), np.int64))
        places = scratch((threads, 1 << MOST_DIGIT_BITS), np.int64)
        _order(threads, columns, pairs, values.view(torch.int32), ends, places, targets.bit_length())
    return pairs, columns, values
