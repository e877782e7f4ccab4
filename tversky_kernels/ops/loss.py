"""The operator `cross_entropy`."""

from typing import Unpack

import torch.nn.functional as F
from torch import Tensor

from tversky_kernels.backends import AUTO
from tversky_kernels.core.options import ScoreOptions
from tversky_kernels.core.plan import make_plan
from tversky_kernels.core.values import accumulator
from tversky_kernels.ops.inputs import as_problem
from tversky_kernels.ops.objective import Objective, row_losses
from tversky_kernels.ops.registry import public_op
from tversky_kernels.ops.scores import scores
from tversky_kernels.ops.streamed import row_sums, total_loss

# So few logits are less than one block, and keeping them costs less than the sweep's bookkeeping.
FEW_LOGITS = 1 << 20


@public_op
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
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
    backend: str = AUTO,
    **options: Unpack[ScoreOptions],
) -> Tensor:
    objective = Objective(target, class_weight, ignore_index, label_smoothing, z_loss, reduction)
    objective.check(a, b)
    problem = as_problem(a, b, features, theta, alpha, beta, bias, make_plan(**options))
    count, wide = problem.a.shape[0] * b.shape[0], accumulator(problem.a.dtype)
    # A symbolic count would tie a compiled graph to one side of the limit.
    if not z_loss and isinstance(count, int) and count <= FEW_LOGITS:
        logits, weight = scores(problem, backend, wide), class_weight if class_weight is None else class_weight.to(wide)
        keywords = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
        return objective.shaped(F.cross_entropy(logits, target.reshape(-1).long(), weight, **keywords), problem.a)  # type: ignore[arg-type]
    labels, weights, divisor = objective.by_row(b.shape[0], problem.a)
    if reduction == "none":
        losses = row_losses(row_sums(problem, labels, backend), labels, weights)
    else:
        losses = total_loss(problem, labels, weights, backend)
    return objective.shaped(objective.reduced(losses, divisor), problem.a)
