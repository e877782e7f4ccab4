"""`core.softmax.softmax` in one launch: a tile of rows finds its peaks, then its sums, and then writes its gradient."""

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.triton.blocks import Block, Matrix, Several, Size, f, load, span, store, zeros
from tversky_kernels.backends.triton.launch import fit, launch, tiles
from tversky_kernels.core.softmax import Labels, RowSums, RowWeights

ELEMENTS = 2048  # for each program, at a time
MASKED = tl.constexpr(float("-inf"))


@triton.jit
def _entries(vector: Matrix, index: Block) -> Block:
    return tl.load(vector.pointer + index, index < vector.columns, 0)


@triton.jit
def _logits(logits: Matrix, i: Block, step: Size, COLUMNS: tl.constexpr) -> tuple[Block, Block]:
    j = span(step, COLUMNS)
    return j, tl.where(j[None, :] < logits.columns, load(logits, i, j), MASKED)


@triton.jit
def softmax_kernel(
    out: Several,
    grad: Matrix,
    logits: Matrix,
    target: Matrix,
    spread: Matrix,
    weights: Several,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i, steps, zero = span(tl.program_id(0), ROWS), tl.cdiv(logits.columns, COLUMNS), zeros(logits, ROWS, COLUMNS)
    peaks, totals, weighted, label = zero + MASKED, zero, zero, _entries(target, i)
    for step in range(steps):
        peaks = tl.maximum(peaks, _logits(logits, i, step, COLUMNS)[1])
    peak = tl.max(peaks, 1)
    shift = tl.where(peak == MASKED, 0.0, peak)[:, None]  # a shard may hold masked classes only
    for step in range(steps):
        j, block = _logits(logits, i, step, COLUMNS)
        totals += tl.exp(block - shift)
        if spread is not None:
            weighted += tl.where(
                j[None, :] < logits.columns, (block - shift) * _entries(spread, j).to(zero.dtype)[None, :], 0.0
            )
    total, inside = tl.sum(totals, 1), i < logits.rows
    picked = tl.load(logits.pointer + i * logits.stride + label, inside & (label >= 0) & (label < logits.columns), 0)
    sums = peak, tl.log(total), picked, tl.sum(weighted, 1)
    for index in tl.static_range(4):
        tl.store(out[index].pointer + i, sums[index], inside)

    if grad is not None:
        of_square, of_log_total, of_picked, of_weighted = weights
        factor = _entries(of_log_total, i) + 2 * _entries(of_square, i) * (peak + tl.log(total))
        factor, at_target = tl.where(total == 0, 0.0, f.divide(factor, total)), _entries(of_picked, i)
        for step in range(steps):
            j, block = _logits(logits, i, step, COLUMNS)
            value = tl.exp(block - shift) * factor[:, None] + tl.where(
                j[None, :] == label[:, None], at_target[:, None], 0.0
            )
            if spread is not None:
                value += _entries(of_weighted, i)[:, None] * _entries(spread, j)[None, :]
            store(grad, i, j, value)


def softmax(out: RowSums, grad: Tensor | None, logits: Tensor, labels: Labels, weights: RowWeights | None) -> None:
    columns = fit(logits.shape[1], 16, ELEMENTS)
    rows = ELEMENTS // columns
    tensors = {
        "out": list(out),
        "grad": grad,
        "logits": logits,
        **labels._asdict(),
        "weights": weights and list(weights),
    }
    launch(softmax_kernel, tiles((len(logits), rows)), logits.device, 8, **tensors, ROWS=rows, COLUMNS=columns)
