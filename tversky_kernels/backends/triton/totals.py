"""out = Σ parts, in a fixed order and in out's dtype, for several outputs in one launch. All are contiguous."""

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.triton.blocks import Matrix, Several, Tile, span, zeros
from tversky_kernels.backends.triton.launch import launch, tiles

ELEMENTS = 2048  # for each program, at a time


@triton.jit
def _total(out: Matrix, parts: Matrix, TILE: tl.constexpr) -> None:
    size, count = tl.cast(out.rows, tl.int64) * out.columns, parts.rows // out.rows
    index, total = span(tl.program_id(0), TILE.columns), zeros(parts, TILE.rows, TILE.columns)
    if tl.program_id(0) < tl.cdiv(size, TILE.columns):
        for step in range(tl.cdiv(count, TILE.rows)):
            part = span(step, TILE.rows)[:, None]
            total += tl.load(parts.pointer + part * size + index[None, :], (part < count) & (index[None, :] < size), 0)
        tl.store(out.pointer + index, tl.sum(total, 0), index < size)


@triton.jit
def totals_kernel(outs: Several, parts: Several, TILES: tl.constexpr) -> None:
    for job in tl.static_range(len(TILES)):
        _total(outs[job], parts[job], TILES[job])


@lru_cache(maxsize=1024)
def _cover(sizes: tuple[tuple[int, int], ...]) -> tuple[int, tuple[Tile, ...]]:
    # Few shapes of tile, so that a new batch size seldom compiles anything.
    widths = [4 if size <= 4 else 32 if count > 16 else 256 for size, count in sizes]
    programs = max(tiles((size, width)) for (size, _), width in zip(sizes, widths, strict=True))
    return programs, tuple(Tile(ELEMENTS // width, width) for width in widths)


def add_up(jobs: list[tuple[Tensor, Tensor]]) -> None:
    if jobs:
        programs, each = _cover(tuple([(out.numel(), parts.shape[0]) for out, parts in jobs]))
        outs, parts = map(list, zip(*jobs, strict=True))
        launch(totals_kernel, programs, outs[0].device, outs=outs, parts=parts, TILES=each)
