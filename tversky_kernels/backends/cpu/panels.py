"""Sums with the lanes along the result's columns, as a matrix library makes them.

    pair_sums   out[i, j] = Σ_k term(x[i, k], y[j, k])                 x [batch·N, K], y [batch·M, K]
    pull        out[i, k] = Σ_j x[i, j]·slope(own[i, k], y[j, k])      x is a gradient

A thread writes a panel of y's operands to its stack, aligned and padded, and passes a block of x's rows over it.
"""

from functools import cache
from typing import Any

from tversky_kernels.backends.cpu.settings import NONE, OTHER, OWN, PAIRED_PRODUCT, PRODUCT, Settings, f
from tversky_kernels.backends.cpu.simd.memory import (
    Matrix,
    carve,
    lanes,
    load,
    load_block,
    load_repeated,
    load_transposed,
    load_whole,
    on_stack,
    piece,
    store,
    store_whole,
    viewed_as,
    zeros,
)
from tversky_kernels.backends.cpu.simd.team import Team, groups, inlined, routine, share
from tversky_kernels.backends.cpu.simd.tiles import VECTOR_BYTES, add_pair_products, pair

ROWS = 6
VECTORS = 4 if VECTOR_BYTES == 64 else 2  # a tile of ROWS × VECTORS leaves a few registers free
DEPTH = 256  # a panel's rows. Sums leave the registers this often, which bounds their rounding error.
HEIGHT = 44 * ROWS  # the most rows of a block
TILE_ROOM = ROWS * DEPTH * 8 // VECTOR_BYTES  # vectors


@inlined
def _height_and_parts(team: Team, batch: int, rows: int, vectors: int) -> tuple[int, int, int]:
    """A block's rows, the blocks, and the parts into which the columns are cut, so that threads get equal work."""
    tiles, threads = groups(rows, ROWS), 1 if batch >= 4 * team.size else team.size
    down = 1
    for candidate in range(2, min(threads, tiles) + 1):
        # Each block writes its own panels, so rows are only divided where they are many.
        if threads % candidate == 0 and tiles * threads >= candidate * candidate * min(vectors, 16):
            down = candidate
    height = ROWS * groups(tiles, down * groups(tiles, down * (HEIGHT // ROWS)))
    return height, groups(rows, height), threads // down


@routine
def _write_operands(
    out: Matrix, source: Matrix, row: int, column: int, rows: int, width: int, kind: int, s: Settings
) -> None:
    for i in range(rows):
        for k in range(0, width, VECTORS * lanes(out)):
            store(out, i, k, f.operand(load_block(source, row + i, column + k, 1, VECTORS), kind, s))


@routine
def _write_transposed(panel: Matrix, source: Matrix, row: int, column: int, depth: int, width: int) -> None:
    for j in range(0, width, lanes(panel)):
        for k in range(0, depth, lanes(panel)):
            store_whole(panel, k, j, load_transposed(source, row + j, column + k))


@routine
def _in_pairs(panel: Matrix) -> Matrix:
    """Put each two rows in one."""
    for j in range(0, panel.rows, 2):
        high = load_whole(panel, j + 1, 0, 1, VECTORS) if j + 1 < panel.rows else zeros(panel, 1, VECTORS)
        store_whole(panel, j // 2, 0, pair(load_whole(panel, j, 0, 1, VECTORS), high))
    return carve(panel, 0, groups(panel.rows, 2), panel.columns)


@cache
def _make_strip(family: int, slopes: bool) -> Any:
    """Add one panel's terms to ROWS rows of a block. x's element (i, j) is at flat index i·down + j·along."""

    def make_tile(vectors: int) -> Any:
        @inlined
        def tile(sums: Matrix, x: Matrix, steps: Any, panel: Matrix, own: Matrix, left: int, k: int, add: bool) -> None:
            down, along = steps
            total = zeros(panel, ROWS, vectors)
            a = load_block(own, 0, left + k, ROWS, vectors) if slopes and family != PRODUCT else total
            for j in range(panel.rows):
                g, b = load_repeated(x, j * along, down, x.rows - 1, ROWS), load_whole(panel, j, k, 1, vectors)
                if family == PRODUCT:
                    total += g * b
                elif family == PAIRED_PRODUCT:
                    total = add_pair_products(total, g, b)
                elif slopes:
                    total += f.feature_term_backward(g, a, b, family)
                else:
                    total += f.feature_term(g, b, family)
            store_whole(sums, 0, k, total + load_whole(sums, 0, k, ROWS, vectors) if add else total)

        return tile

    # The other terms need more registers, and have enough instructions to fill the processor with a narrower tile.
    has_wide = family in (PRODUCT, PAIRED_PRODUCT) or (family == f.LEAST and not slopes)
    narrow, double, wide = map(make_tile, (1, 2, VECTORS))

    @routine
    def strip(
        sums: Matrix, x: Matrix, steps: Any, panel: Matrix, own: Matrix, left: int, width: int, add: bool
    ) -> None:
        size = VECTORS * lanes(panel)
        sums, panel = carve(sums, 0, ROWS, size), carve(panel, 0, panel.rows, size)  # constant strides
        if has_wide and width > size - lanes(panel):
            wide(sums, x, steps, panel, own, left, 0, add)
        else:
            done = 0
            if has_wide and VECTORS > 2 and width > lanes(panel):
                double(sums, x, steps, panel, own, left, 0, add)
                done = 2 * lanes(panel)
            for k in range(done, width, lanes(panel)):
                narrow(sums, x, steps, panel, own, left, k, add)

    return strip


@inlined
def _rows_from(x: Matrix, row: int) -> Matrix:
    return carve(x, row * x.columns, x.rows - row, x.columns)


@routine
def _write_block(out: Matrix, block: Matrix, top: int, rows: int, left: int, width: int, add: int) -> None:
    for i in range(rows):
        for k in range(0, width, lanes(block)):
            value = load_whole(block, i, k, 1, 1)
            store(out, top + i, left + k, value + load(out, top + i, left + k) if add else value)


def _over_blocks(fill: Any) -> Any:
    """Deal out the blocks of a result. `fill` makes one, of `rows` × `width` from (top, left) on."""

    @routine
    def over_blocks(team: Team, batch: int, out: Matrix, add: int, x: Matrix, y: Matrix, own: Matrix, how: Any) -> None:
        n, size, vectors = out.rows // batch, VECTORS * lanes(y), groups(out.columns, lanes(y))
        block, panel = on_stack(y, HEIGHT, VECTORS), on_stack(y, DEPTH, VECTORS)
        height, blocks, parts = _height_and_parts(team, batch, n, vectors)
        for unit in share(team, batch * blocks * parts):
            z, top, part = unit // (blocks * parts), unit % blocks * height, unit // blocks % parts
            xs, ys, owns, rows = piece(x, z, batch), piece(y, z, batch), piece(own, z, batch), min(height, n - top)
            end = min(vectors * (part + 1) // parts * lanes(y), out.columns)
            for left in range(vectors * part // parts * lanes(y), end, size):
                width = min(size, end - left)
                fill(block, panel, xs, ys, owns, top, rows, left, width, *how)
                _write_block(piece(out, z, batch), block, top, rows, left, width, add)

    return over_blocks


@inlined
def _narrow(tile: Matrix, x: Matrix) -> Matrix:
    return carve(viewed_as(tile, x), 0, tile.rows, 2 * tile.columns)


@inlined
def _wide(tile: Matrix, x: Matrix) -> Matrix:
    return tile


@cache
def make_pair_sums(family: int) -> Any:
    """PAIRED_PRODUCT is for bfloat16, with operands that it holds exactly."""
    strip, as_written = _make_strip(family, False), _narrow if family == PAIRED_PRODUCT else _wide

    @routine
    def fill_sums(
        block: Matrix,
        panel: Matrix,
        x: Matrix,
        y: Matrix,
        own: Matrix,
        top: int,
        rows: int,
        left: int,
        width: int,
        statistic: int,
        s: Settings,
    ) -> None:
        tile = carve(on_stack(y, TILE_ROOM, 1), 0, ROWS, DEPTH)
        written = as_written(tile, x)
        for term in range(1 if OWN[statistic, 1] == NONE else 2):
            for start in range(0, x.columns, DEPTH):
                depth = min(DEPTH, x.columns - start)
                part, add = carve(panel, 0, depth, panel.columns), start + term > 0
                _write_transposed(panel, y, left, start, depth, width)
                if OTHER[statistic, term] != f.RAW:
                    _write_operands(panel, panel, 0, 0, depth, width, OTHER[statistic, term], s)
                if family == PAIRED_PRODUCT:
                    part = _in_pairs(part)
                for i in range(0, rows, ROWS):
                    count = min(ROWS, rows - i)
                    _write_operands(written, x, top + i, start, count, depth, OWN[statistic, term], s)
                    strip(_rows_from(block, i), carve(tile, 0, count, DEPTH), (DEPTH, 1), part, part, 0, width, add)

    over_blocks = _over_blocks(fill_sums)

    @routine
    def pair_sums(team: Team, batch: int, out: Matrix, x: Matrix, y: Matrix, statistic: int, s: Settings) -> None:
        over_blocks(team, batch, out, 0, x, y, y, (statistic, s))

    return pair_sums


@cache
def make_pull(family: int) -> Any:
    strip = _make_strip(family, True)

    @routine
    def fill_pull(
        block: Matrix,
        panel: Matrix,
        x: Matrix,
        y: Matrix,
        own: Matrix,
        top: int,
        rows: int,
        left: int,
        width: int,
        transposed: int,
        kind: int,
        s: Settings,
    ) -> None:
        down, along = steps = (1, x.columns) if transposed else (x.columns, 1)
        for start in range(0, y.rows, DEPTH):
            part = carve(panel, 0, min(DEPTH, y.rows - start), panel.columns)
            _write_operands(panel, y, start, left, part.rows, width, kind, s)
            for i in range(0, rows, ROWS):
                grads = carve(x, (top + i) * down + start * along, rows - i, 0)
                strip(_rows_from(block, i), grads, steps, part, _rows_from(own, top + i), left, width, start > 0)

    over_blocks = _over_blocks(fill_pull)

    @routine
    def pull(
        team: Team,
        batch: int,
        out: Matrix,
        add: int,
        x: Matrix,
        transposed: int,
        own: Matrix,
        y: Matrix,
        kind: int,
        s: Settings,
    ) -> None:
        over_blocks(team, batch, out, add, x, y, own, (transposed, kind, s))

    return pull
