"""Prototypes sharded by class, as a DTensor. Each rank scores the same inputs against its own classes.

Every other tensor is whole and the same on all ranks, as a plain tensor or a replicated DTensor, and ends up with
its whole gradient. For the loss, the ranks exchange four numbers for each row.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from tversky_kernels.backends.choice import AUTO
from tversky_kernels.core.plan import make_plan
from tversky_kernels.core.softmax import Labels, RowSums
from tversky_kernels.core.values import Problem, accumulator
from tversky_kernels.ops.inputs import as_problem, check_per_class
from tversky_kernels.ops.objective import Objective, row_losses
from tversky_kernels.ops.scores import scores
from tversky_kernels.ops.streamed import row_sums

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
            raise RuntimeError("with prototypes sharded by class there are first derivatives only")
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
        self.count, size = len(b), -(-len(b) // self.mesh.size())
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

    def problem(self, bias: Any, options: dict[str, Any], **others: Tensor | None) -> Problem:
        shared = {name: self.shared(name, x) for name, x in others.items()}
        check_per_class("bias", bias, self.count, self.prototypes.device)
        if isinstance(bias, DTensor) and bias.device_mesh == self.mesh and bias.placements == BY_CLASS:
            bias = bias.to_local()
        elif bias is not None:
            bias = self.shared("bias", bias)[self.classes]
        return as_problem(b=self.prototypes, bias=bias, plan=make_plan(**options), **shared)

    def whole_scores(self, own: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(own, (0, self.classes.stop - self.classes.start - own.shape[1]))
        return self.gather(padded.contiguous()).transpose(0, 1).flatten(1)[:, : self.count]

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
    problem = shard.problem(bias, options, a=a, features=features, theta=theta, alpha=alpha, beta=beta)
    own = scores(problem, AUTO, problem.a.dtype).view(*a.shape[:-1], len(problem.b))
    whole = torch.empty(*a.shape[:-1], len(b), device="meta")
    return DTensor.from_local(own, shard.mesh, [Shard(own.dim() - 1)], shape=whole.shape, stride=whole.stride())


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
    of_loss = {name: options.pop(name) for name in Objective._fields if name in options}
    objective = Objective(shard.whole("target", target), class_weight, **of_loss)
    objective.check(a, b)
    problem = shard.problem(bias, options, a=a, features=features, theta=theta, alpha=alpha, beta=beta)
    if target.is_floating_point():
        logits = shard.whole_scores(scores(problem, AUTO, accumulator(problem.a.dtype)))
        return objective.shaped(objective.of_logits(logits), problem.a)
    labels, weights, divisor = objective.by_row(len(b), problem.a)
    spread = None if labels.spread is None else labels.spread[shard.classes]
    own = row_sums(problem, Labels(labels.target - shard.classes.start, spread), AUTO)

    each = RowSums(*shard.gather(torch.stack(own)).unbind(1))
    peak = each.peak.detach().amax(0)
    shifts, weighted = each.peak.detach() - peak, each.weighted.sum(0)
    if spread is not None:
        weighted = weighted + (shifts.nan_to_num(neginf=0.0) * shard.gather(spread.sum(0, keepdim=True))).sum(0)
    sums = RowSums(peak, (each.log_total + shifts).logsumexp(0), each.picked.sum(0), weighted)
    return objective.shaped(objective.reduced(row_losses(sums, labels, weights), divisor), problem.a)
