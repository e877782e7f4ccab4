"""Registering `torch.ops.tversky_kernels`, and what the operators have in common."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tversky_kernels import backends

LIBRARY = torch.library.Library("tversky_kernels", "DEF")

# The schema of `Plan.options` and the backend's name, which end the arguments of most kernel ops.
PLAN = "str intersection, str difference, str model, float smoothing, float scale, bool straight_through, str backend"
SCALARS = "Tensor theta, Tensor alpha, Tensor beta"

# `torch.compile` keeps what it traced inside an op on disk, under a key that sees only the op's arguments.
# Passing this as one of them retires those graphs when the library changes.
_SOURCES = sorted([*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("*.py")])
REVISION = f"{zlib.crc32(b''.join(path.read_bytes() for path in _SOURCES)):x}"

_is_subclass_like = torch._C._dispatch_isTensorSubclassLike
under_transform = torch._C._are_functorch_transforms_active


def kernel_op(schema: str, fake: Callable[..., Any], vmap: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Register a function as an op that runs a backend. Compilers treat it as opaque.

    It is private: it has no autograd, and trusts that a public op has checked its arguments.
    """

    def register(function: Callable[..., Any]) -> Any:
        def run(*args: Any) -> Any:
            with torch._C._DisableAutocast():
                return function(*args)

        name = LIBRARY.define(schema)
        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        op = getattr(torch.ops.tversky_kernels, name).default
        torch.library.register_fake(op, fake, lib=LIBRARY)
        torch.library.register_vmap(op, vmap or partial(vmap_by_loop, op), lib=LIBRARY)
        return op

    return register


def public_op(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Register a function that is built on kernel ops, and return it unchanged.

    The op also takes a `revision`, which it ignores: see `REVISION`.
    """

    def register(function: Callable[..., Any]) -> Any:
        def run(*args: Any, revision: str = "", **options: Any) -> Any:
            return function(*args, **options)

        name = LIBRARY.define(schema.replace(") ->", ', str revision="") ->'))
        LIBRARY.impl(name, run, "CompositeImplicitAutograd")
        # `torch.func` can only transform an `autograd.Function` that it meets before its own dispatch begins.
        LIBRARY.impl(name, run, "FuncTorchDynamicLayerFrontMode")
        return function

    return register


def vmap_by_loop(op: Any, info: Any, axes: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    """One call for each entry. Gradients of shared tensors must stay apart, so entries cannot become a batch."""
    if info.batch_size == 0:
        raise ValueError("vmap over an empty batch is not supported")
    results = [
        op(*(arg.select(axis, index) if isinstance(axis, int) else arg for arg, axis in zip(args, axes, strict=True)))
        for index in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or transforms this call, so that a backend may run without the dispatcher's cost."""
    for x in tensors:
        # The memory of the last two kinds does not hold their values until the dispatcher writes them out.
        if x is not None and (_is_subclass_like(x) or x.is_meta or x._is_zerotensor() or x.is_neg()):
            return False
    return not (under_transform() or torch._C._is_tracing())


def is_differentiated(*tensors: Tensor | None) -> bool:
    if under_transform() or forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def pin_backend(name: str, device: torch.device) -> str:
    """Fix the choice, so that backward follows forward. A traced graph keeps "auto" and decides when it runs."""
    tracing = torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling()
    return name if tracing else backends.resolve(name, device)


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError("tversky_kernels has first derivatives only: its gradients cannot be differentiated again")


class FinalGradient(torch.autograd.Function):
    """Runs a backward op. `once_differentiable` would let some second derivatives come out as silent zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: Callable[..., Any], *tensors: Tensor | None) -> Any:
        return op(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        refuse_second_derivative()


def run_backward(op: Callable[..., Any], tensors: tuple[Tensor | None, ...], *settings: Any) -> Any:
    if torch.is_grad_enabled():
        return FinalGradient.apply(lambda *inputs: op(*inputs, *settings), *tensors)
    return op(*tensors, *settings)


def split_scalars(dscalars: Tensor | None, scalars: Any, needed: Any) -> list[Tensor | None]:
    if dscalars is None or not any(needed):
        return [None] * 3
    parts = zip(dscalars.split_with_sizes((1, 1, 1)), scalars, needed, strict=True)
    return [(part if s.dim() == 1 else part.view(s.shape)) if need else None for part, s, need in parts]
