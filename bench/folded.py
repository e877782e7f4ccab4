"""Plain PyTorch as an expert would tune it: the default score as one product, on the fastest matrix library."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import plain
from bench.race import DEVICE

HAS_ONEDNN = DEVICE == "cpu" and torch.backends.mkldnn.is_available()


def _product(x: Tensor, y: Tensor) -> Tensor:
    dense = y if y.T.is_contiguous() else y.contiguous()  # other strides take a path that is 100 times as slow
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, None, "none", [], "")


# Inductor fails to lower oneDNN's own op here.
_opaque = torch.library.custom_op("bench::product", _product, mutates_args=())
_opaque.register_fake(lambda x, y: x.new_empty(len(x), len(y)))


def _onednn(x: Tensor, y: Tensor) -> Tensor:
    return _opaque(x.contiguous(), y) if torch.compiler.is_compiling() else _product(x, y)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return _onednn(x, y)

    @staticmethod
    def backward(ctx, grad):
        (x, y), (of_x, of_y) = ctx.saved_tensors, ctx.needs_input_grad
        # oneDNN needs its left operand transposed in memory, so that is the smaller one.
        dy = of_y and (_onednn(grad.T, x.T) if grad.shape[1] <= x.shape[1] else _onednn(x.T, grad.T).T)
        return _onednn(grad, y.T) if of_x else None, dy if of_y else None


def linear(x: Tensor, y: Tensor) -> Tensor:
    """PyTorch only sends bfloat16 to oneDNN by itself."""
    return _OneDnnLinear.apply(x, y) if HAS_ONEDNN and x.dtype == torch.float32 else F.linear(x, y)


def folded_operands(a: Tensor, theta: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    return theta * a - beta * plain.absent(a), -alpha * a


def query_vectors(a: Tensor, *scalars: Tensor) -> Tensor:
    return torch.cat(folded_operands(a, *scalars), 1)


def target_vectors(b: Tensor) -> Tensor:
    return torch.cat([b, plain.absent(b)], 1)


def similarity(a: Tensor, b: Tensor, features: Tensor, *scalars: Tensor, model: str = "contrast", **options) -> Tensor:
    a, b = linear(a, features).relu(), linear(b, features).relu()
    if options or model != "contrast":
        return plain.score(plain.measures_of(a, b, dot=linear, **options), *scalars, model)
    if torch.is_grad_enabled() and b.requires_grad:  # apart, backward skips the product for the absences
        shared, alone = folded_operands(a, *scalars)
        return linear(shared, b) + linear(alone, plain.absent(b))
    return linear(query_vectors(a, *scalars), target_vectors(b))


def cross_entropy(a: Tensor, b: Tensor, features: Tensor, target: Tensor, *scalars: Tensor, scale: float) -> Tensor:
    return F.cross_entropy(similarity(a, b, features, *(scale * scalar for scalar in scalars)), target)


def linear_cross_entropy(a: Tensor, b: Tensor, features: Tensor, target: Tensor, *scalars: Tensor, scale: float):
    """PyTorch's own loss in chunks, on the folded vectors. It picks its own matrix library."""
    vectors = scale * query_vectors(linear(a, features).relu(), *scalars), target_vectors(linear(b, features).relu())
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=512, chunking_method=None)
    return F.linear_cross_entropy(*vectors, target, options=options)
