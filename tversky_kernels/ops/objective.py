"""Cross-entropy and its options, as a weighted sum of each row's `RowSums`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels.core.options import check_choice
from tversky_kernels.core.softmax import Labels, RowSums, RowWeights
from tversky_kernels.core.torch_private import assert_on_device, is_autocast
from tversky_kernels.core.values import accumulator
from tversky_kernels.ops.inputs import check_per_class
from tversky_kernels.ops.registry import kernel_op


@kernel_op(lambda target, classes, ignore_index: target.new_empty(target.shape))
def class_indices(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The targets, with −1 for ignored ones. As in `F.cross_entropy`, a GPU asserts where a CPU raises."""
    target = target.contiguous()
    ignored = target == ignore_index
    valid = ignored | ((target >= 0) & (target < classes))
    if not target.is_cpu and assert_on_device:
        assert_on_device(valid.all(), "a target is out of bounds")
    elif not valid.all():
        raise IndexError(f"Target {int(target[~valid][0])} is out of bounds for {classes} classes")
    return target.masked_fill(ignored, -1)


def row_losses(sums: RowSums, labels: Labels, weights: RowWeights) -> Tensor:
    losses = weights.of_log_total * sums.log_total + weights.of_picked * (sums.picked - sums.peak)
    losses = losses + weights.of_weighted * sums.weighted + weights.of_square * (sums.peak + sums.log_total).square()
    return torch.where(labels.target >= 0, losses, 0)


class Objective(NamedTuple):
    target: Tensor
    class_weight: Tensor | None
    ignore_index: int
    label_smoothing: float
    z_loss: float
    reduction: str

    def check(self, a: Tensor, b: Tensor) -> None:
        target, weight = self.target, self.class_weight
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        if b.dim() != 2 or b.shape[0] == 0:
            raise ValueError(f"b must be [classes, d] with at least one class; got {list(b.shape)}")
        if target.is_complex() or target.dtype == torch.bool:
            raise TypeError(f"target must hold integer class indices or floating probabilities; got {target.dtype}")
        if target.is_floating_point() and target.shape != (*a.shape[:-1], b.shape[0]):
            wanted = f"integer class indices, or probabilities {[*a.shape[:-1], b.shape[0]]}"
            raise TypeError(f"target must hold {wanted}; got {target.dtype} {list(target.shape)}")
        if not target.is_floating_point() and target.shape != a.shape[:-1]:
            raise ValueError(
                f"target must be {list(a.shape[:-1])}, one class for each row of a; got {list(target.shape)}"
            )
        if target.device != a.device:
            raise ValueError(f"target is on {target.device}, but the input is on {a.device}")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1; got {self.label_smoothing}")
        check_per_class("class_weight", weight, b.shape[0], a.device)
        if weight is not None and weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("class_weight gets no gradient, as in F.cross_entropy: detach it")

    def of_logits(self, logits: Tensor) -> Tensor:
        """The loss on logits [N, M] that are held."""
        soft, reduction = self.target.is_floating_point(), self.reduction
        target = self.target.reshape(logits.shape).to(logits.dtype) if soft else self.target.reshape(-1).long()
        weight = None if self.class_weight is None else self.class_weight.to(logits.dtype)
        loss = F.cross_entropy(
            logits,
            target,
            weight,
            ignore_index=self.ignore_index,
            reduction=reduction,
            label_smoothing=self.label_smoothing,
        )
        if not self.z_loss:
            return loss
        counted = torch.ones_like(logits[:, 0], dtype=torch.bool) if soft else target != self.ignore_index
        return loss + self.z_loss * self.reduced(torch.where(counted, logits.logsumexp(1).square(), 0), counted.sum())

    def by_row(self, classes: int, like: Tensor) -> tuple[Labels, RowWeights, Tensor]:
        """The rows' labels and weights, and what a mean divides their losses by."""
        target, smoothing = (
            class_indices(self.target.reshape(-1).long(), classes, self.ignore_index),
            self.label_smoothing,
        )
        counted = (target >= 0).to(accumulator(like.dtype))
        each_class = counted.new_ones(classes) if self.class_weight is None else self.class_weight.to(counted.dtype)
        own = counted * each_class[target]
        divisor, at_target, everywhere = own.sum(), (1 - smoothing) * own, smoothing * counted
        # The penalty has no class weight, so its mean is over the count of rows.
        z_loss = self.z_loss * divisor / counted.sum().clamp(min=1) if self.reduction == "mean" else self.z_loss
        weights = RowWeights(z_loss * counted, at_target + everywhere * each_class.mean(), -at_target, -everywhere)
        return Labels(target, each_class / classes if smoothing else None), weights, divisor

    def reduced(self, losses: Tensor, divisor: Tensor) -> Tensor:
        if self.reduction != "mean":
            return losses if self.reduction == "none" else losses.sum()
        # With no row counted, `F.cross_entropy` gives NaN and gradients of 0.
        return torch.where(divisor == 0, torch.nan, losses.sum() / torch.where(divisor == 0, 1, divisor))

    def shaped(self, loss: Tensor, like: Tensor) -> Tensor:
        loss = (
            loss.view(self.target.shape[: -1 if self.target.is_floating_point() else None])
            if self.reduction == "none"
            else loss
        )
        return loss if is_autocast(like.device) else loss.to(like.dtype)
