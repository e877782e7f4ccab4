"""Registering `torch.ops.tversky_kernels`. Every schema is inferred from a function's annotations."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from typing import Any, TypeVar, cast, get_args

import torch
import torch.compiler.config
from torch import Tensor

from tversky_kernels.core.options import Options
from tversky_kernels.core.revision import REVISION
from tversky_kernels.core.torch_private import dispatch_modes, is_ordinary, no_autocast, run_before_transforms
from tversky_kernels.ops.flat import fields, flatten, reader_of, unflatten

LIBRARY = torch.library.Library("tversky_kernels", "DEF")
Function = TypeVar("Function", bound=Callable[..., Any])


def _define(name: str, parameters: list[Parameter], outputs: int) -> Any:
    def prototype() -> None: ...

    returns = Tensor if outputs == 1 else tuple[(Tensor,) * outputs]  # type: ignore[misc]
    prototype.__signature__ = Signature(parameters, return_annotation=returns)  # type: ignore[attr-defined]
    LIBRARY.define(torch.library.infer_schema(prototype, mutates_args=(), op_name=name))
    return getattr(torch.ops.tversky_kernels, name).default


def public_op(function: Function) -> Function:
    """Register a function that is built on kernel ops, and return it unchanged.

    Its `**options` become keywords. It ignores a `revision`, which stored programs pass.
    """

    def run(*args: Any, revision: str = "", **options: Any) -> Any:
        # A compile cache cannot see inside an op, but it traces the op before it makes its key.
        if dispatch_modes() and REVISION not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += f" tversky_kernels {REVISION}"
        return function(*args, **options)

    own = signature(function)
    parameters, defaults = [p for p in own.parameters.values() if p.name != "options"], {}
    if "options" in own.parameters:
        (keywords,) = get_args(own.parameters["options"].annotation)
        defaults = {name: Options._field_defaults[name] for name in keywords.__annotations__}
    for name, default in (defaults | {"revision": ""}).items():
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=type(default)))
    _define(function.__name__, parameters, len(fields({"out": own.return_annotation})))
    LIBRARY.impl(function.__name__, run, "CompositeImplicitAutograd")
    run_before_transforms(LIBRARY, function.__name__, run)
    return function


def kernel_op(fake: Callable[..., Any] | None, by_row: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Make a function an op that compilers treat as opaque, or with no `fake` one that they trace through.

    It is private: it has no autograd, and trusts that a public op has checked its arguments.
    `by_row` names the outputs that follow the rows of the first tensor, if those rows are independent.
    """

    def register(function: Function) -> Function:
        kinds = dict(function.__annotations__)
        returns, name = kinds.pop("return"), f"_{function.__name__}"
        outputs = list(fields({"out": returns}))
        parameters = [Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, annotation=k) for n, k in fields(kinds).items()]
        op = _define(name, parameters, len(outputs))

        readers = [reader_of(kind) for kind in kinds.values()]

        def run(body: Callable[..., Any], *args: Any) -> Any:
            flat = iter(args)
            with no_autocast():
                result = body(*[read(flat) for read in readers])
            if returns is Tensor:
                return result
            # An op cannot return None, and no real output is bool.
            return tuple([args[0].new_empty(size=(0,), dtype=torch.bool) if x is None else x for x in flatten(result)])

        @wraps(function)
        def call(*args: Any) -> Any:
            flat = flatten(args)
            if not torch.is_grad_enabled() and is_ordinary(*[x for x in flat if isinstance(x, Tensor)]):
                with no_autocast():
                    return function(*args)
            out = op(*flat)
            return out if returns is Tensor else unflatten(returns, (None if x.dtype == torch.bool else x for x in out))

        LIBRARY.impl(name, partial(run, function), "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
        if fake:
            LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_fake(op, partial(run, fake), lib=LIBRARY)
            torch.library.register_vmap(op, partial(_vmap, op, [name in by_row for name in outputs]), lib=LIBRARY)
        return cast(Function, call)

    return register


def _vmap(op: Any, by_row: list[bool], info: Any, axes: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    """More rows, or else one call for each entry: gradients of shared tensors must stay apart."""
    (first, *others), (axis, *other_axes) = args, axes
    if any(by_row) and first.dim() == 3 and not any(isinstance(other, int) for other in other_axes):
        first = first.movedim(axis, 0)
        out = op(first.flatten(0, 1), *others)
        if isinstance(out, Tensor):
            return out.unflatten(0, first.shape[:2]), 0
        outputs = zip(out, by_row, strict=True)
        split = [
            (x.unflatten(-2, first.shape[:2]), x.dim() - 2) if on and x.dim() > 1 else (x, None) for x, on in outputs
        ]
        return tuple(zip(*split, strict=True))
    if info.batch_size == 0:
        raise ValueError("vmap over an empty batch is not supported")
    results = [
        op(*(arg.select(axis, index) if isinstance(axis, int) else arg for arg, axis in zip(args, axes, strict=True)))
        for index in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(by_row)
