"""Cross-entropy from three sums for each row of the logits. Only those sums differ between devices or shards."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels.backends import AUTO
from tversky_kernels.backends.base import accumulator
from tversky_kernels.inputs import as_objects, check_per_class, check_scalars, is_autocast
from tversky_kernels.ops.library import SCALARS, kernel_op, public_op
from tversky_kernels.ops.logits import logit_sums
from tversky_kernels.ops.public import BACKEND, OBJECTS, OPTIONS
from tversky_kernels.ops.scores import scores
from tversky_kernels.plan import check_choice, check_options, make_plan

# So few logits are less than one block, and keeping them is faster than computing them twice.
FEW_LOGITS = 1 << 20


@kernel_op(
    "_class_indices(Tensor target, SymInt classes, int ignore_index) -> Tensor",
    lambda target, *_: target.new_empty(target.shape),
)
def class_indices(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The targets, with −1 for ignored ones. As in `F.cross_entropy`, a GPU asserts where a CPU raises."""
    target = target.contiguous()
    ignored = target == ignore_index
    valid = ignored | ((target >= 0) & (target < classes))
    if target.is_cuda:
        torch._assert_async(valid.all(), "a target is out of bounds")
    elif not valid.all():
        raise IndexError(f"Target {int(target[~valid][0])} is out of bounds for {classes} classes")
    return target.masked_fill(ignored, -1)


@public_op(
    f"cross_entropy({OBJECTS}, Tensor target, {SCALARS}, Tensor? bias=None, Tensor? class_weight=None, *, {OPTIONS}, "
    "bool straight_through=False, int ignore_index=-100, float label_smoothing=0.0, float z_loss=0.0, "
    f'str reduction="mean", {BACKEND}) -> Tensor'
)
def cross_entropy(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    target: Tensor,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    *,
    intersection: str = "product",
    difference: str = "ignorematch",
    model: str = "contrast",
    normalize: bool = False,
    smoothing: float = 0.0,
    scale: float = 1.0,
    straight_through: bool = False,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
    backend: str = AUTO,
    sums_of: Callable[..., Any] = logit_sums,
) -> Tensor:
    """`sums_of` lets sharded prototypes supply the sums their own way."""
    check_options(intersection, difference, model)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    a, b, features = as_objects(features, normalize, a=a, b=b)
    _check(a, b, target, label_smoothing)
    classes, wide = b.shape[0], accumulator(a.dtype)
    check_scalars((theta, alpha, beta), a.device)
    check_per_class("bias", bias, classes, a.device)
    check_per_class("class_weight", class_weight, classes, a.device)
    if class_weight is not None and class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weight gets no gradient, as in F.cross_entropy: detach it")

    plan = make_plan(intersection, difference, model, smoothing, scale, straight_through)
    rows, labels = a.reshape(-1, a.shape[-1]), target.reshape(-1).long()
    bias, class_weight = (None if vector is None else vector.to(wide) for vector in (bias, class_weight))
    inputs, count = (rows, b, features, (theta, alpha, beta), bias), rows.shape[0] * classes
    # A symbolic count would tie a compiled graph to one side of the limit.
    if sums_of is logit_sums and not z_loss and isinstance(count, int) and count <= FEW_LOGITS:
        logits = scores(*inputs, plan, backend, wide)
        loss = F.cross_entropy(
            logits,
            labels,
            class_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    else:
        labels = class_indices(labels, classes, ignore_index)
        weights = a.new_ones(classes, dtype=wide) if class_weight is None else class_weight
        sums = sums_of(*inputs, labels, weights / classes if label_smoothing else None, plan, backend)
        loss = _from_sums(sums, labels, weights, label_smoothing, z_loss, reduction)
    loss = loss.view(target.shape) if reduction == "none" else loss
    return loss if is_autocast(a.device) else loss.to(a.dtype)


def _from_sums(
    sums: Any, labels: Tensor, weights: Tensor, label_smoothing: float, z_loss: float, reduction: str
) -> Tensor:
    (log_total, picked, weighted), counted = sums, labels >= 0
    own_weight = torch.where(counted, weights[labels], 0)
    losses = own_weight * (log_total - picked)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (weights.mean() * log_total - weighted)
    loss = _reduce(losses, counted, own_weight, reduction)
    return loss + z_loss * _reduce(log_total.square(), counted, counted, reduction) if z_loss else loss


def _reduce(losses: Tensor, counted: Tensor, weights: Tensor, reduction: str) -> Tensor:
    losses = torch.where(counted, losses, 0)
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def _check(a: Tensor, b: Tensor, target: Tensor, label_smoothing: float) -> None:
    if b.dim() != 2 or b.shape[0] == 0:
        raise ValueError(f"b must be [classes, d] with at least one class; got {list(b.shape)}")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(f"target must hold integer class indices; got {target.dtype}")
    if target.shape != a.shape[:-1]:
        raise ValueError(f"target must be {list(a.shape[:-1])}, one class for each row of a; got {list(target.shape)}")
    if target.device != a.device:
        raise ValueError(f"target is on {target.device}, but the input is on {a.device}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {label_smoothing}")
