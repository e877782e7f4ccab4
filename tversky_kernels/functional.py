"""Tversky similarity as functions. docs/model.md has the formulas, and docs/api.md the options.

In all of them, `features` is the bank [K, d], or None if the objects already hold their projections.
`alpha` weighs what only the first object has, and `beta` what only the second has.
`similarity` and `cross_entropy` also take a `b` that is a DTensor sharded by row: see docs/many-devices.md.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple, Unpack

import torch
from torch import Tensor

from tversky_kernels.backends.choice import AUTO, PLAIN, choice
from tversky_kernels.core.fixed import note_search
from tversky_kernels.core.options import MeasureOptions, ScoreOptions
from tversky_kernels.core.torch_private import is_exporting, is_jit_tracing
from tversky_kernels.core.values import TopK
from tversky_kernels.ops import loss, public, vectors
from tversky_kernels.ops.inputs import Scalar, as_scalars, check_tensor
from tversky_kernels.ops.routes import is_making_onnx
from tversky_kernels.prepared import Prepared

_ORDINARY = (Tensor, torch.nn.Parameter)


class Measures(NamedTuple):
    common: Tensor
    a_only: Tensor
    b_only: Tensor


def _call(op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A compiler or tracer sees the registered op. Eager code skips the dispatcher and runs the same function."""
    if not torch.compiler.is_compiling() and not is_jit_tracing():
        return op(*args, **options)
    stored = is_exporting() or not torch.compiler.is_compiling()
    if stored and (choice.name == "torch" or is_making_onnx()):
        # The program will run without this library, and where it is ONNX, without gradients.
        exact = {"straight_through": False} if is_making_onnx() and "straight_through" in options else {}
        return op(*args, **options | exact, backend=PLAIN)
    # `torch.compile` guards on the choice, and gives it to both passes. A stored program makes its own.
    return getattr(torch.ops.tversky_kernels, op.__name__)(*args, **options, backend=AUTO if stored else choice.name)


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
        if not (type(a) in _ORDINARY and type(b) in _ORDINARY and type(features) in _ORDINARY):
            _check_tensors(features, a=a, b=b, sharded=sharded)
        return a, b, features
    _check_tensors(features, a=a)
    _check_prepared(b, features, options)
    return _call(public.project, a, b.features, normalize=b.normalize), b.projections, None


def _check_prepared(b: Prepared, features: Tensor | None, options: MeasureOptions) -> None:
    normalize = options.pop("normalize", False)
    if normalize != b.normalize:
        raise ValueError(f"b was prepared with normalize={b.normalize}, but this call has normalize={normalize}")
    given, held = (None if bank is None else list(bank.shape) for bank in (features, b.features))
    if given != held:
        raise ValueError(f"b was prepared with features of shape {held}; got {given}")


def prepare(b: Tensor, features: Tensor | None, *, normalize: bool = False) -> Prepared:
    """Project fixed targets once. The result is accepted in place of `b`, and later changes do not reach it."""
    _check_tensors(features, b=b)
    # An ordinary tensor counts its changes, which lets a backend keep what it derives from one.
    inferring = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if inferring else nullcontext():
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
    *,
    where: Any = None,
    **options: Unpack[ScoreOptions],
) -> TopK:
    """The k best rows of b for each row of a, best first and ties to the lower index. The values get no gradient.

    `where` is a bool mask [M] of the rows to consider. A place that none fills holds the index −1 and the value −inf.
    """
    objects = _objects(a, b, features, options)
    if isinstance(b, Prepared) and not torch.compiler.is_compiling():
        note_search(b.projections)
    where = where if where is None else torch.as_tensor(where, device=a.device)
    return TopK(*_call(public.topk, *objects, k, *as_scalars(a, theta, alpha, beta), where, **options))


def query_vectors(
    a: Tensor,
    features: Tensor | None,
    theta: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    **options: Unpack[ScoreOptions],
) -> Tensor:
    """Vectors whose inner products with `target_vectors` are the scores. They hold the scalars and the scale."""
    _check_tensors(features, a=a)
    return _call(vectors.query_vectors, a, features, *as_scalars(a, theta, alpha, beta), **options)


def target_vectors(b: Tensor | Prepared, features: Tensor | None, **options: Unpack[ScoreOptions]) -> Tensor:
    if isinstance(b, Prepared):
        _check_prepared(b, features, options)
        b, features = b.projections, None
    _check_tensors(features, b=b)
    return _call(vectors.target_vectors, b, features, **options)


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
    """`F.cross_entropy` on the logits scale·score + bias, without holding them. a is [..., d].

    `target` is class indices [...], or probabilities [..., M].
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
