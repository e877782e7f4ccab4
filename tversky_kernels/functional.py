"""Tversky similarity as functions. docs/model.md has the formulas, and docs/api.md the options.

In all of them, `features` is the bank [K, d], or None if the objects already hold their projections.
`alpha` weighs what only the first object has, and `beta` what only the second has.
`similarity` and `cross_entropy` also take a `b` that is a DTensor sharded by row: see docs/many-devices.md.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Unpack

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.core.options import MeasureOptions, ScoreOptions
from tversky_kernels.core.revision import REVISION
from tversky_kernels.core.torch_private import is_exporting
from tversky_kernels.core.values import TopK
from tversky_kernels.ops import loss, public
from tversky_kernels.ops.inputs import Scalar, as_scalars, check_tensor

_ORDINARY = (Tensor, torch.nn.Parameter)


class Measures(NamedTuple):
    common: Tensor
    a_only: Tensor
    b_only: Tensor


@dataclass(frozen=True, eq=False)
class Prepared:
    """A snapshot of targets' projections and of the bank behind them. Nothing in it changes or gets a gradient."""

    projections: Tensor
    features: Tensor | None
    normalize: bool

    def __len__(self) -> int:
        return len(self.projections)

    def to(self, *args: Any, **kwargs: Any) -> "Prepared":
        features = None if self.features is None else self.features.to(*args, **kwargs)
        return Prepared(self.projections.to(*args, **kwargs), features, self.normalize)


def _call(op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A compiler sees the registered op. Eager code skips the dispatcher and runs the same function."""
    if not torch.compiler.is_compiling():
        return op(*args, **options)
    # `torch.compile` guards on the choice, and gives it to both passes. An exported program makes its own.
    backend = backends.AUTO if is_exporting() else backends.choice.name
    return getattr(torch.ops.tversky_kernels, op.__name__)(*args, **options, backend=backend, revision=REVISION)


def _call_sharded(op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    from tversky_kernels import sharded

    return getattr(sharded, op.__name__)(*args, **options)


def _is_dtensor(value: object) -> bool:
    # By name, because importing the class takes longer than importing this library.
    return type(value).__name__ == "DTensor"


def _check_tensors(features: Tensor | None, *, sharded: bool = False, **tensors: Tensor) -> None:
    if features is not None:
        tensors["features"] = features
    for name, tensor in tensors.items():
        if type(tensor) not in _ORDINARY:
            check_tensor(name, tensor)
            if _is_dtensor(tensor) and not sharded:
                raise TypeError(
                    f"{name} is a DTensor. Only similarity and cross_entropy take those, and only with b sharded by "
                    "class: pass its full_tensor() or to_local(), or under FSDP call the layer itself"
                )


def _objects(
    a: Tensor, b: Tensor | Prepared, features: Tensor | None, options: MeasureOptions, sharded: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """With prepared targets, this projects a, and takes `normalize` out of the options."""
    if not isinstance(b, Prepared):
        _check_tensors(features, a=a, b=b, sharded=sharded)
        return a, b, features
    _check_tensors(features, a=a)
    normalize = options.pop("normalize", False)
    if normalize != b.normalize:
        raise ValueError(f"b was prepared with normalize={b.normalize}, but this call has normalize={normalize}")
    given, held = (None if bank is None else list(bank.shape) for bank in (features, b.features))
    if given != held:
        raise ValueError(f"b was prepared with features of shape {held}; got {given}")
    return _call(public.project, a, b.features, normalize=normalize), b.projections, None


def prepare(b: Tensor, features: Tensor | None, *, normalize: bool = False) -> Prepared:
    """Project fixed targets once. The result is accepted in place of `b`, and later changes do not reach it."""
    _check_tensors(features, b=b)
    bank = None if features is None else features.detach().clone()
    return Prepared(_call(public.project, b.detach(), bank, normalize=normalize), bank, normalize)


def similarity(
    a: Tensor,
    b: Tensor | Prepared,
    features: Tensor | None,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    *,
    bias: Tensor | None = None,
    **options: Unpack[ScoreOptions],
) -> Tensor:
    """scale·score + bias for every pair.

    a [..., d] and b [M, d] give [..., M]; a [*B, N, d] and b [*B, M, d] give [*B, N, M].
    """
    sharded = _is_dtensor(b)
    tensors = *_objects(a, b, features, options, sharded), *as_scalars(a, theta, alpha, beta), bias
    return (_call_sharded if sharded else _call)(public.similarity, *tensors, **options)


def paired_similarity(
    a: Tensor,
    b: Tensor | Prepared,
    features: Tensor | None,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    **options: Unpack[ScoreOptions],
) -> Tensor:
    """scale·score of each row of a [..., d] with the same row of b [..., d]. Leading axes broadcast."""
    objects = _objects(a, b, features, options)
    return _call(public.paired_similarity, *objects, *as_scalars(a, theta, alpha, beta), **options)


def measures(a: Tensor, b: Tensor | Prepared, features: Tensor | None, **options: Unpack[MeasureOptions]) -> Measures:
    """f(A∩B), f(A−B) and f(B−A) for every pair, each shaped as `similarity` is."""
    objects = _objects(a, b, features, options)
    return Measures(*_call(public.measures, *objects, **options).unbind())


def salience(x: Tensor, features: Tensor | None) -> Tensor:
    """The total strength of each object's features: [..., d] gives [...]."""
    _check_tensors(features, x=x)
    return _call(public.salience, x, features)


def topk(
    a: Tensor,
    b: Tensor | Prepared,
    features: Tensor | None,
    k: int,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    **options: Unpack[ScoreOptions],
) -> TopK:
    """The k best rows of b for each row of a, best first and ties to the lower index. The values get no gradient."""
    objects = _objects(a, b, features, options)
    return TopK(*_call(public.topk, *objects, k, *as_scalars(a, theta, alpha, beta), **options))


def cross_entropy(
    a: Tensor,
    b: Tensor | Prepared,
    features: Tensor | None,
    target: Tensor,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    **options: Unpack[ScoreOptions],
) -> Tensor:
    """`F.cross_entropy` on the logits scale·score + bias, without holding them. a is [..., d] and target [...].

    `z_loss` adds that multiple of each counted row's squared log-sum-exp, with no class weight.
    """
    sharded = _is_dtensor(b)
    objects = _objects(a, b, features, options, sharded)
    _check_tensors(None, target=target, sharded=sharded)
    tensors = *objects, target, *as_scalars(a, theta, alpha, beta), bias, class_weight
    of_loss = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "reduction": reduction,
    }
    return (_call_sharded if sharded else _call)(loss.cross_entropy, *tensors, **of_loss, **options)
