"""Each row's k best scores in a heap, with the worst at its root. Most scores fail one comparison with that."""

import torch
from torch import Tensor

from tversky_kernels.backends.base import accumulator
from tversky_kernels.backends.cpu.memory import Matrix, elements, lanes, load
from tversky_kernels.backends.cpu.team import Kernel, Team, inlined, routine, share, threads_for
from tversky_kernels.backends.cpu.tiles import true_lanes
from tversky_kernels.backends.ranking import Ranking

VACANT = torch.iinfo(torch.int64).max


@inlined
def _beats(value: float, index: int, other: float, other_index: int) -> bool:
    if value != value or other != other:
        return value != value and (other == other or index < other_index)
    return value > other or (value == other and index < other_index)


@routine
def push(values: Matrix, indices: Matrix, row: int, value: float, index: int) -> None:
    """Put a candidate in the row's heap if it beats the root."""
    k, heap, held, node = values.columns, elements(values), elements(indices), 0
    root = row * k
    if not _beats(value, index, heap[root], held[root]):
        return
    while 2 * node + 1 < k:
        child = root + 2 * node + 1
        if 2 * node + 2 < k and _beats(heap[child], held[child], heap[child + 1], held[child + 1]):
            child += 1
        if not _beats(value, index, heap[child], held[child]):
            break
        heap[root + node], held[root + node] = heap[child], held[child]
        node = child - root
    heap[root + node], held[root + node] = value, index


@routine
def _offer(team: Team, values: Matrix, indices: Matrix, scores: Matrix, start: int) -> None:
    for i in share(team, scores.rows):
        root = i * values.columns
        for j in range(0, scores.columns, lanes(scores)):
            beaten = true_lanes(load(scores, i, j) <= elements(values)[root])
            if beaten != (1 << lanes(scores)) - 1 or elements(indices)[root] == VACANT:
                for column in range(j, min(j + lanes(scores), scores.columns)):
                    push(values, indices, i, elements(scores)[i * scores.columns + column], start + column)


_offer_kernel = Kernel(_offer)


def empty_heaps(rows: int, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.full((rows, k), -torch.inf, dtype=dtype, device="cpu"), torch.full((rows, k), VACANT, device="cpu")


def in_order(values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    indices, by_index = indices.sort()
    values, by_value = values.gather(1, by_index).sort(dim=1, descending=True, stable=True)
    return values, indices.gather(1, by_value)


class HeapRanking(Ranking):
    heaps: tuple[Tensor, Tensor] | None = None

    def offer(self, scores: Tensor, start: int) -> None:
        scores = scores.to(accumulator(scores.dtype))
        self.heaps = self.heaps or empty_heaps(len(scores), self.k, scores.dtype)
        _offer_kernel(threads_for(scores.numel()), *self.heaps, scores, start)

    def result(self) -> tuple[Tensor, Tensor]:
        assert self.heaps is not None
        return in_order(*self.heaps)
