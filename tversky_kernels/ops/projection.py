"""x·featuresᵀ on a backend's own matrix product, for callers that keep or inspect projections."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.backends.choice import FASTEST, asked_for
from tversky_kernels.core.torch_private import under_transform
from tversky_kernels.ops.registry import kernel_op
from tversky_kernels.ops.routes import takes_plain_form

# Below this many multiply-adds, the op would cost more than any backend could save.
SMALL = 1 << 22


@kernel_op(lambda x, y, backend: x.new_empty((x.shape[0], y.shape[0])))
def product(x: Tensor, y: Tensor, backend: str) -> Tensor:
    if x.numel() == 0 or y.numel() == 0:
        return x.new_zeros((len(x), len(y)))
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"the shapes of a traced call do not fit together: {list(x.shape)} and {list(y.shape)}")
    return backends.run(backend, x.device, lambda chosen: chosen.matmul(x, y, x.dtype))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(x, y)
        ctx.backend = backend
        return product(x, y, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        dx = _Product.apply(grad, y.T, ctx.backend) if ctx.needs_input_grad[0] else None
        return dx, _Product.apply(grad.T, x.T, ctx.backend) if ctx.needs_input_grad[1] else None, None


def project(x: Tensor, features: Tensor | None, backend: str) -> Tensor:
    if features is None:
        return x
    chosen = asked_for(backend) != FASTEST
    work = x.numel() * features.shape[0]
    # A symbolic size would tie a compiled graph to one side of the limit.
    small = not chosen and isinstance(work, int) and work < SMALL
    if small or under_transform() or takes_plain_form(backend, x, features):
        return F.linear(x, features)
    flat = _Product.apply(x.reshape(-1, x.shape[-1]), features, backends.pinned(backend))
    return flat.view(*x.shape[:-1], features.shape[0])
