"""Prototypes sharded by class, as a DTensor. Each rank scores the same inputs against its own classes.

Every other tensor is whole and the same on all ranks, as a plain tensor or a replicated DTensor, and ends up with
its whole gradient. For the loss, the ranks exchange three numbers for each row.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from tversky_kernels.backends.base import Scalars
from tversky_kernels.inputs import check_per_class
from tversky_kernels.ops import loss, public
from tversky_kernels.ops.library import refuse_second_derivative
from tversky_kernels.ops.logits import logit_sums
from tversky_kernels.plan import Plan

BY_CLASS = (Shard(0),)


class _SumGradient(torch.autograd.Function):
    """The identity. Each rank's classes give one part of the gradient, so backward adds the parts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


class _Shard:
    """This rank's classes, and its view of the other arguments."""

    def __init__(self, b: DTensor) -> None:
        if b.dim() != 2 or b.placements != BY_CLASS:
            raise ValueError(
                "a DTensor b must be [classes, d], placed as [Shard(0)] on a mesh of one axis; "
                f"got {list(b.shape)}, placed as {list(b.placements)}"
            )
        self.mesh, self.prototypes = b.device_mesh, b.to_local()
        self.group, self.rank = self.mesh.get_group(), self.mesh.get_local_rank()
        # DTensor splits as `torch.chunk` does: the last shards may be short or empty.
        size = -(-len(b) // self.mesh.size())
        self.classes = slice(self.rank * size, (self.rank + 1) * size)

    def whole(self, name: str, x: Tensor | None) -> Any:
        if not isinstance(x, DTensor):
            return x
        if x.device_mesh != self.mesh or x.placements != (Replicate(),):
            raise ValueError(
                f"with b sharded by class, {name} must be a plain tensor or replicated on b's mesh; "
                f"got {list(x.placements)} on {x.device_mesh}"
            )
        return x.to_local()

    def shared(self, name: str, x: Tensor | None) -> Any:
        return None if x is None else _SumGradient.apply(self.whole(name, x), self.group)

    def scalars(self, scalars: Scalars) -> Scalars:
        theta, alpha, beta = map(self.shared, ("theta", "alpha", "beta"), scalars)
        return theta, alpha, beta

    def bias(self, bias: Tensor | None) -> Tensor | None:
        if isinstance(bias, DTensor) and bias.device_mesh == self.mesh and bias.placements == BY_CLASS:
            return bias.to_local()
        return None if bias is None else self.shared("bias", bias)[self.classes]

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked. All ranks go on to the same loss, so the gradient needs no exchange."""
        parts = [torch.empty_like(x) for _ in range(self.mesh.size())]
        dist.all_gather(parts, x.detach(), group=self.group)
        parts[self.rank] = x
        return torch.stack(parts)


@torch.compiler.disable
def similarity(
    a: Tensor,
    b: DTensor,
    features: Tensor | None,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> DTensor:
    """The scores, sharded along their last axis."""
    shard = _Shard(b)
    check_per_class("bias", bias, len(b), a.device)
    objects = shard.shared("a", a), shard.prototypes, shard.shared("features", features)
    scores = public.similarity(*objects, *shard.scalars((theta, alpha, beta)), shard.bias(bias), **options)
    whole = torch.empty(*scores.shape[:-1], len(b), device="meta")
    return DTensor.from_local(scores, shard.mesh, [Shard(scores.dim() - 1)], shape=whole.shape, stride=whole.stride())


@torch.compiler.disable
def cross_entropy(
    a: Tensor,
    b: DTensor,
    features: Tensor | None,
    target: Tensor,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    **options: Any,
) -> Tensor:
    """The loss over all classes, as a plain tensor that is the same on every rank."""
    shard = _Shard(b)
    if isinstance(class_weight, DTensor):
        class_weight = class_weight.full_tensor()
    objects = shard.shared("a", a), b, shard.shared("features", features)
    rest = shard.whole("target", target), *shard.scalars((theta, alpha, beta)), bias, class_weight
    return loss.cross_entropy(*objects, *rest, **options, sums_of=_logit_sums)


def _logit_sums(
    a: Tensor,
    b: DTensor,
    features: Tensor | None,
    scalars: Scalars,
    bias: Tensor | None,
    target: Tensor,
    spread: Tensor | None,
    plan: Plan,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    shard = _Shard(b)
    bias, spread = shard.bias(bias), None if spread is None else spread[shard.classes]
    own = logit_sums(a, shard.prototypes, features, scalars, bias, target - shard.classes.start, spread, plan, backend)
    log_totals, picked, weighted = shard.gather(own).unbind(1)
    return log_totals.logsumexp(0), picked.sum(0), weighted.sum(0)
