"""The operator `cross_entropy`."""

from typing import Unpack

from torch import Tensor

from tversky_kernels.backends.choice import AUTO
from tversky_kernels.core.options import ScoreOptions
from tversky_kernels.core.plan import make_plan
from tversky_kernels.core.values import Problem, accumulator
from tversky_kernels.ops.inputs import as_problem
from tversky_kernels.ops.objective import Objective, row_losses
from tversky_kernels.ops.registry import public_op
from tversky_kernels.ops.routes import takes_plain_form
from tversky_kernels.ops.scores import scores
from tversky_kernels.ops.streamed import row_sums, total_loss

# So few logits are less than one block, and keeping them costs less than the sweep's bookkeeping.
FEW_LOGITS = 1 << 20


def holds_logits(problem: Problem) -> bool:
    """Whether they are few, or far fewer than the projections, which are held anyway."""
    n, m, k = (
        problem.a.shape[0],
        problem.b.shape[0],
        problem.a.shape[1] if problem.features is None else problem.features.shape[0],
    )
    # A symbolic count would tie a compiled graph to one side of the limit.
    return isinstance(n * m * k, int) and n * m <= max(FEW_LOGITS, (n + m) * k // 4)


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
    # Probabilities are as many as the logits, so streaming would save nothing.
    if target.is_floating_point() or takes_plain_form(backend, *problem.tensors) or holds_logits(problem):
        return objective.shaped(objective.of_logits(scores(problem, backend, accumulator(problem.a.dtype))), problem.a)
    labels, weights, divisor = objective.by_row(b.shape[0], problem.a)
    if reduction == "none":
        losses = row_losses(row_sums(problem, labels, backend), labels, weights)
    else:
        losses = total_loss(problem, labels, weights, backend)
    return objective.shaped(objective.reduced(losses, divisor), problem.a)
