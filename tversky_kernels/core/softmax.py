"""What a loss needs from each row of logits, and the gradient that it gives them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Labels(NamedTuple):
    target: Tensor  # [N]; one outside 0..M−1 picks nothing
    spread: Tensor | None  # [M], for label smoothing


class RowSums(NamedTuple):
    """Each is [N]. The peak is a constant, kept apart so that an offset common to a row cancels exactly."""

    peak: Tensor
    log_total: Tensor  # log Σ exp(logit − peak)
    picked: Tensor  # the logit at the target, or 0
    weighted: Tensor  # Σ spread·(logit − peak), or 0


class RowWeights(NamedTuple):
    """A row's loss, as multiples of (peak + log_total)² and of the other three sums."""

    of_square: Tensor
    of_log_total: Tensor
    of_picked: Tensor
    of_weighted: Tensor


def softmax(logits: Tensor, labels: Labels, weights: RowWeights | None) -> RowSums:
    """With `weights`, the logits become their gradient. Without, they are used up."""
    column = labels.target.clamp(0, logits.shape[1] - 1).unsqueeze(1)
    inside, peak = column.squeeze(1) == labels.target, logits.amax(1)
    picked = torch.where(inside, logits.gather(1, column).squeeze(1), 0)
    logits.sub_(peak.nan_to_num(neginf=0.0).unsqueeze(1))  # a shard may hold masked classes only
    weighted = torch.zeros_like(peak) if labels.spread is None else logits @ labels.spread
    total = logits.exp_().sum(1)
    sums = RowSums(peak, total.log(), picked, weighted)
    if weights is not None:
        factor = weights.of_log_total + 2 * weights.of_square * (peak + sums.log_total)
        logits.mul_(torch.where(total == 0, 0, factor / total).unsqueeze(1))
        # One element a row, so a plain scatter does it, with no atomics.
        logits.scatter_(1, column, logits.gather(1, column) + torch.where(inside, weights.of_picked, 0).unsqueeze(1))
        if labels.spread is not None:
            logits.addr_(weights.of_weighted, labels.spread)
    return sums


def plain_sums(logits: Tensor, labels: Labels) -> RowSums:
    """The same sums, in differentiable ops."""
    peak = logits.detach().amax(1)
    shifted, chosen = (
        logits - peak[:, None],
        labels.target[:, None] == torch.arange(logits.shape[1], device=logits.device),
    )
    weighted = torch.zeros_like(peak) if labels.spread is None else shifted @ labels.spread
    return RowSums(peak, shifted.logsumexp(1), torch.where(chosen, logits, 0).sum(1), weighted)
