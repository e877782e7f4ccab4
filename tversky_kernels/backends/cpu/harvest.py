"""What both searches share: a bound on `common`, keeping what they find, and going on where they stopped.

A search kernel returns when it has done a call's worth of work, so that Ctrl-C is heard, or when its hits may no
longer fit. Each worker notes its place in its row of `progress`, and the next call goes on from there.
Buffers come from NumPy, whose calls take a fraction of PyTorch's time, which a single query would notice.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import COLUMN_BITS, Found, Wanted, Weighting
from tversky_kernels.backends.cpu.ranking import VACANT, in_order, push
from tversky_kernels.backends.cpu.settings import f
from tversky_kernels.backends.cpu.simd.memory import Matrix, elements
from tversky_kernels.backends.cpu.simd.team import inlined
from tversky_kernels.core.values import TopK

PLACE, FILLED, DONE = range(3)  # the columns of `progress`
FIRST_ROOM, MOST_ROOM = 1 << 14, 1 << 22  # hits of one worker in one call
WORK_A_CALL = 1 << 23  # of one worker, in columns of a tile or entries of a list: a few tenths of a second at most
SLACK = 1e-6  # well above float32's rounding of a score, relative to its largest term

Launch = Callable[[Tensor, Tensor, Tensor, "Goal"], None]  # values, keys, progress


class Goal(NamedTuple):
    least: float
    ranked: int  # `values` and `keys` are heaps. If not, each worker has a row of them for its hits
    once: int
    work: int


class Basket(NamedTuple):
    """Where one worker puts what it finds."""

    values: Matrix
    keys: Matrix
    state: Matrix  # its row of `progress`
    worker: int
    goal: Goal


@inlined
def least_common(w: Weighting, least: float, size: float, largest: float) -> tuple[float, float]:
    """(base, slope) such that score ≥ least implies common ≥ base + slope·|v|, for |u| = size and |v| ≤ largest."""
    scale = (size + largest) * (abs(w.theta) + abs(w.alpha) + abs(w.beta))
    if w.model == f.CONTRAST:
        p, q, r, scale = w.theta + w.alpha + w.beta, w.beta, least + w.alpha * size, scale + abs(least)
    elif least > 0 and min(w.theta, w.alpha, w.beta) >= 0:
        p, q, r = w.theta + least * (w.alpha + w.beta - w.theta), least * w.beta, least * w.alpha * size
        scale *= 1 + least
    else:
        return -np.inf, 0.0
    if not (p > 1e-100 and 1e-30 < scale < 1e30):
        return -np.inf, 0.0
    inverse = 1 / p
    return (r - SLACK * scale) * inverse, q * inverse


@inlined
def may_go_on(basket: Basket, work: int, step: int) -> bool:
    """Whether the call has work left to do a step that finds at most `step` hits, and room for them."""
    fits = basket.goal.ranked != 0 or elements(basket.state)[FILLED] + step <= basket.keys.columns
    return fits and work < basket.goal.work


@inlined
def bar_of(basket: Basket, heap: int) -> float:
    """No lower score is kept."""
    return np.float64(elements(basket.values)[heap * basket.keys.columns]) if basket.goal.ranked else basket.goal.least


@inlined
def keep(basket: Basket, heap: int, i: int, j: int, score: float) -> None:
    if basket.goal.ranked:
        push(basket.values, basket.keys, heap, score, j)
    elif score >= basket.goal.least:
        at = basket.worker * basket.keys.columns + elements(basket.state)[FILLED]
        elements(basket.values)[at], elements(basket.keys)[at] = score, i << COLUMN_BITS | j
        elements(basket.state)[FILLED] += 1


def _progress(workers: int) -> np.ndarray:
    return np.zeros((workers, 16), np.int64)  # long rows, so that workers share no cache line


def best(launch: Launch, workers: int, rows: int, sets: int, k: int, wanted: Wanted) -> TopK:
    """From `sets` sets of a heap for each row. They start full of scores that are just too low."""
    values = np.full((sets * rows, k), np.nextafter(np.float32(wanted.least), np.float32(-np.inf)))
    heaps, progress = (torch.from_numpy(values), torch.from_numpy(np.full(values.shape, VACANT))), _progress(workers)
    while not all(progress[:, DONE].tolist()):
        launch(*heaps, torch.from_numpy(progress), Goal(wanted.least, 1, 0, WORK_A_CALL))
    return in_order(*heaps, rows)


def every(launches: Iterable[Launch], workers: int, step: int, wanted: Wanted) -> Found:
    """All hits. A worker stops when it has no room for `step` more."""
    all_values, all_pairs, room = bytearray(), bytearray(), FIRST_ROOM
    for launch in launches:
        progress, goal = _progress(workers), Goal(wanted.least, 0, int(wanted.once), WORK_A_CALL)
        while not all(progress[:, DONE].tolist()):
            values, pairs = np.empty((workers, room + step), np.float32), np.empty((workers, room + step), np.int64)
            launch(torch.from_numpy(values), torch.from_numpy(pairs), torch.from_numpy(progress), goal)
            filled, progress[:, FILLED] = progress[:, FILLED].tolist(), 0
            for worker, count in enumerate(filled):
                all_values += values[worker, :count].data
                all_pairs += pairs[worker, :count].data
            room = min(4 * room, MOST_ROOM) if max(filled) > room else room
    return Found(*map(torch.from_numpy, (np.frombuffer(all_pairs, np.int64), np.frombuffer(all_values, np.float32))))
