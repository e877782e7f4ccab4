"""Ranking by tiles. A kernel that makes scores reports each tile's peak, and only the best k tiles are read again.

A key is a score and an index in one int64, which orders as the ranking does: by score, NaN first, then by lower index.
A row's k best scores lie in the k tiles with the best keys.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.ranking import Ranking
from tversky_kernels.backends.triton.blocks import Block, Matrix, Size, load, place, span, store
from tversky_kernels.backends.triton.launch import launch, tiles
from tversky_kernels.core.values import TopK

WIDTH = 128  # of a tile, for scores that come without peaks
ROWS = tl.constexpr(8)
LAST_INDEX = tl.constexpr((1 << 32) - 1)
LOWEST = tl.constexpr(-(1 << 31))


@triton.jit
def _flip(bits: Block) -> Block:
    """Between a float32's bits and an integer in the same order. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _ordered(scores: Block, inside: Block) -> Block:
    x = scores.to(tl.float32)
    bits = tl.where(x == 0, 0, tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000))
    return tl.where(inside, _flip(bits), LOWEST)


@triton.jit
def _key(ordered: Block, index: Block) -> Block:
    return ordered.to(tl.int64) << 32 | (index.to(tl.int64) ^ LAST_INDEX)


@triton.jit
def _index(key: Block) -> Block:
    return key & LAST_INDEX ^ LAST_INDEX


@triton.jit
def store_peaks(peaks: Matrix, i: Block, tile: Size, scores: Block, inside: Block) -> None:
    tl.store(
        peaks.pointer + i * peaks.stride + tile,
        _key(tl.max(_ordered(scores, inside[None, :]), 1), tile),
        i < peaks.rows,
    )


@triton.jit
def peaks_kernel(peaks: Matrix, scores: Matrix, WIDTH: tl.constexpr) -> None:
    _, down, across = place(tl.program_id(0), scores.rows, scores.columns, ROWS, WIDTH)
    i, j = span(down, ROWS), span(across, WIDTH)
    store_peaks(peaks, i, across, load(scores, i, j), j < scores.columns)


@triton.jit
def candidates_kernel(keys: Matrix, scores: Matrix, chosen: Matrix, start: Size, WIDTH: tl.constexpr) -> None:
    """The key of every score in each row's chosen tiles."""
    _, down, slot = place(tl.program_id(0), chosen.rows, chosen.columns, ROWS, 1)
    i = span(down, ROWS)
    j = _index(load(chosen, i, span(slot, 1))) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (i[:, None] < scores.rows) & (j < scores.columns)
    block = tl.load(scores.pointer + i[:, None] * scores.stride + j, inside, 0)
    store(keys, i, span(slot, WIDTH), _key(_ordered(block, inside), tl.where(inside, start + j, LAST_INDEX)))


@triton.jit
def unpack_kernel(values: Matrix, indices: Matrix, keys: Matrix, WIDTH: tl.constexpr) -> None:
    _, down, across = place(tl.program_id(0), keys.rows, keys.columns, ROWS, WIDTH)
    i, j = span(down, ROWS), span(across, WIDTH)
    key = load(keys, i, j)
    store(values, i, j, _flip((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True))
    store(indices, i, j, _index(key))


def new_peaks(scores: Tensor, width: int) -> Tensor:
    return scores.new_empty((len(scores), tiles((scores.shape[1], width))), dtype=torch.int64)


def _programs(x: Tensor, width: int) -> int:
    return tiles((len(x), ROWS.value), (x.shape[1], width))


class TileRanking(Ranking):
    """float64 scores leave no room for an index, and are ranked as on any device."""

    def __init__(self, k: int) -> None:
        super().__init__(k)
        self.keys: list[Tensor] = []

    def offer(self, scores: Tensor, start: int) -> None:
        if scores.dtype == torch.float64:
            return super().offer(scores, start)
        peaks = new_peaks(scores, WIDTH)
        launch(peaks_kernel, _programs(scores, WIDTH), scores.device, peaks=peaks, scores=scores, WIDTH=WIDTH)
        self.offer_tiles(scores, peaks, WIDTH, start)

    def offer_tiles(self, scores: Tensor, peaks: Tensor, width: int, start: int) -> None:
        if start + scores.shape[1] > LAST_INDEX.value:
            raise ValueError(f"the 'triton' backend ranks at most {LAST_INDEX.value} targets")
        chosen = self._best(peaks)
        keys = chosen.new_empty((len(chosen), chosen.shape[1] * width))
        tensors = {"keys": keys, "scores": scores, "chosen": chosen}
        launch(candidates_kernel, _programs(chosen, 1), keys.device, **tensors, start=start, WIDTH=width)
        self.keys.append(keys)
        if sum(keys.shape[1] for keys in self.keys) > max(8 * keys.shape[1], 2 * self.k):
            self.keys = [self._best(torch.cat(self.keys, 1))]

    def result(self) -> TopK:
        if not self.keys:
            return super().result()
        keys = (torch.cat(self.keys, 1) if len(self.keys) > 1 else self.keys[0]).topk(self.k).values
        found = TopK(torch.empty_like(keys, dtype=torch.float32), torch.empty_like(keys))
        launch(unpack_kernel, _programs(keys, 16), keys.device, **found._asdict(), keys=keys, WIDTH=16)
        return found

    def _best(self, keys: Tensor) -> Tensor:
        return keys if keys.shape[1] <= self.k else keys.topk(self.k, sorted=False).values


def at_least(scores: Tensor, peaks: Tensor, width: int, least: float) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, columns and values of the float32 scores that reach `least`, read only from tiles that do."""
    bits = int(np.float32(least + 0.0).view(np.int32))
    rows, chosen = (peaks >= (bits ^ bits >> 31 & 0x7FFFFFFF) << 32).nonzero(as_tuple=True)
    columns = chosen[:, None] * width + torch.arange(width, device=scores.device)
    values = scores[rows[:, None], columns.clamp(max=scores.shape[1] - 1)]
    hit, lane = ((values >= least) & (columns < scores.shape[1])).nonzero(as_tuple=True)
    return rows[hit], columns[hit, lane], values[hit, lane]
