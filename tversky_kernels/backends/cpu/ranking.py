"""Each row's k best scores in a heap, with the worst at its root. Most scores fail one comparison with that."""

import math

import torch
from torch import Tensor

from tversky_kernels.backends.cpu.buffers import empty
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, elements, lanes, load
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.team import Team, inlined, routine, share
from tversky_kernels.backends.cpu.simd.tiles import true_lanes
from tversky_kernels.backends.ranking import Ranking
from tversky_kernels.core.values import TopK

VACANT = torch.iinfo(torch.int64).max


@inlined
def _beats(value: float, index: int, other: float, other_index: int) -> bool:
    """With no branches, which a heap's comparisons would mispredict."""
    nan, other_nan = value != value, other != other
    return (value > other) | (nan > other_nan) | (((value == other) | (nan & other_nan)) & (index < other_index))


@routine
def _sink(values: Matrix, indices: Matrix, root: int, size: int, value: float, index: int) -> None:
    """Replace the root of the heap of `size` entries at flat index `root`."""
    heap, held, node = elements(values), elements(indices), 0
    while 2 * node + 1 < size:
        child = root + 2 * node + 1
        if 2 * node + 2 < size:
            child += _beats(heap[child], held[child], heap[child + 1], held[child + 1])
        if not _beats(value, index, heap[child], held[child]):
            break
        heap[root + node], held[root + node] = heap[child], held[child]
        node = child - root
    heap[root + node], held[root + node] = value, index


@inlined
def push(values: Matrix, indices: Matrix, row: int, value: float, index: int) -> None:
    """Put a candidate in the row's heap if it beats the root."""
    root = row * values.columns
    if _beats(value, index, elements(values)[root], elements(indices)[root]):
        _sink(values, indices, root, values.columns, value, index)


@Kernel
@routine
def _sort(team: Team, values: Matrix, indices: Matrix, rows: int) -> None:
    k, heap, held = values.columns, elements(values), elements(indices)
    for i in share(team, rows):
        for other in range(i + rows, values.rows, rows):
            for entry in range(other * k, other * k + k):
                push(values, indices, i, heap[entry], held[entry])
        for last in range(i * k + k - 1, i * k, -1):
            value, index = heap[last], held[last]
            heap[last], held[last] = heap[i * k], held[i * k]
            _sink(values, indices, i * k, last - i * k, value, index)


@Kernel
@routine
def _offer(team: Team, values: Matrix, indices: Matrix, fresh: int, scores: Matrix, start: int) -> None:
    for i in share(team, scores.rows):
        root = i * values.columns
        for entry in range(root, root + fresh * values.columns):
            elements(values)[entry], elements(indices)[entry] = -math.inf, VACANT
        for j in range(0, scores.columns, lanes(scores)):
            beaten = true_lanes(load(scores, i, j) <= elements(values)[root])
            if beaten != (1 << lanes(scores)) - 1 or elements(indices)[root] == VACANT:
                for column in range(j, min(j + lanes(scores), scores.columns)):
                    push(values, indices, i, elements(scores)[i * scores.columns + column], start + column)


def empty_heaps(rows: int, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.full((rows, k), -torch.inf, dtype=dtype, device="cpu"), torch.full((rows, k), VACANT, device="cpu")


def in_order(values: Tensor, indices: Tensor, rows: int) -> TopK:
    """Each row's best, from one or more sets of `rows` heaps, which it uses up."""
    _sort(threads_for(8 * values.numel()), values, indices, rows)
    return TopK(values, indices) if values.shape[0] == rows else TopK(values[:rows], indices[:rows])


class HeapRanking(Ranking):
    heaps: tuple[Tensor, Tensor] | None = None

    def offer(self, scores: Tensor, start: int) -> None:
        scores, fresh, shape = (
            scores.float() if scores.itemsize == 2 else scores,
            not self.heaps,
            (scores.shape[0], self.k),
        )
        self.heaps = self.heaps or (empty(shape, scores.dtype), empty(shape, torch.int64))
        _offer(threads_for(scores.numel()), *self.heaps, int(fresh), scores, start)

    def result(self) -> TopK:
        assert self.heaps is not None
        return in_order(*self.heaps, self.heaps[0].shape[0])
