"""The one door from tensors to Triton kernels, which keeps each compiled launch so that a repeat skips the dispatch."""

import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.primitives import CannotStart
from tversky_kernels.core.plan import Plan, Statistic
from tversky_kernels.core.values import Problem

MOST_KEPT = 4096
_kept: dict[tuple[Any, ...], Any] = {}


class Hardware(NamedTuple):
    shared_bytes: int
    processors: int


class Matrix(NamedTuple):
    """What a kernel gets for a tensor: its leading axes flattened, and its rows perhaps padded."""

    pointer: Any
    rows: int
    columns: int
    stride: int


class Scalars(NamedTuple):
    """What it gets for a `Problem`. A float in a tuple would arrive as float32, so the options travel as their bits."""

    theta: Any
    alpha: Any
    beta: Any
    options: tuple[int, ...]


class Term(NamedTuple):
    sum: int  # its place in `formulas.SUMS`
    own: int
    other: int


class Codes(NamedTuple):
    """What it gets, as a constant, for a `Plan`."""

    intersection: int
    difference: int
    model: int
    straight_through: bool
    planes: tuple[int, ...]
    terms: tuple[Term, ...]
    pulls_on_a: tuple[Term, ...]
    pulls_on_b: tuple[Term, ...]


def hardware_of(device: torch.device) -> Hardware:
    if triton.knobs.runtime.interpret:
        return Hardware(99 << 10, 4)
    if device.type != "cuda":
        raise RuntimeError(f"the 'triton' backend needs GPU tensors, or TRITON_INTERPRET=1; got tensors on {device}")
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Hardware(properties["max_shared_mem"], properties["multiprocessor_count"])


def launch(
    kernel: Any, programs: int, device: torch.device, warps: int = 4, stages: int = 2, /, **arguments: Any
) -> None:
    """The arguments come in the kernel's order. A list becomes a tuple of matrices, and any other value is hashable."""
    if device.index is not None and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current GPU
            return launch(kernel, programs, device, warps, stages, **arguments)
    # Dtypes, the alignment of pointers, and every other value: all that Triton specialises on.
    described, copies = [kernel.fn, programs, device, warps, stages], list[Tensor]()
    addresses = _addresses(arguments.values(), described, copies)
    if run := _kept.get(key := tuple(described)):
        return run(*addresses)
    assert list(arguments) == kernel.arg_names
    typed = [_constant(value) if name.isupper() else _typed(value) for name, value in arguments.items()]
    if compiled := _dispatch(
        partial(kernel[(programs,)], *typed, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
    ):
        if len(_kept) >= MOST_KEPT:
            _kept.clear()
        _kept[key] = compiled[programs, 1, 1]


def _dispatch(run: Callable[[], Any]) -> Any:
    if triton.knobs.runtime.interpret:
        return run()
    with suppress(Exception):  # a damaged file in the cache, perhaps
        return run()
    try:
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            return run()
    except Exception as error:
        raise CannotStart(f"the 'triton' backend cannot compile a kernel: {error}") from error


@lru_cache(maxsize=MOST_KEPT)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(rows, columns, stride), unless the elements do not lie in evenly spaced rows."""
    rows, axes = 1, [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    step = axes[-1][1] if axes else shape[-1]
    for size, stride in reversed(axes):
        if stride != rows * step:
            return None
        rows *= size
    return (rows, shape[-1], step) if shape[-1] == 1 or strides[-1] == 1 else None


@lru_cache(maxsize=MOST_KEPT)
def _dense_layout(shape: tuple[int, ...]) -> tuple[int, int, int]:
    return prod(shape[:-1]), shape[-1], shape[-1]


def _in_rows(x: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """Outputs are the backend's own, so only an input is ever copied."""
    layout = _dense_layout(x.shape) if x.is_contiguous() else _layout(x.shape, x.stride())
    return (x, layout) if layout else _in_rows(x.contiguous())


def _addresses(values: Any, described: list[Any], copies: list[Tensor]) -> list[Any]:
    """The arguments as a kept launch takes them. `copies` keeps alive what they point to."""
    bound: list[Any] = []
    for value in values:
        if value is None or type(value) is int:
            described.append(value)
        elif isinstance(value, Tensor):
            if value.is_contiguous():
                layout = _dense_layout(value.shape)
            else:
                value, layout = _in_rows(value)
                copies.append(value)
            address = value.data_ptr()
            described += value.dtype, address & 15, layout
            value = address, *layout
        elif type(value) is Problem:
            theta, alpha, beta = value.theta.data_ptr(), value.alpha.data_ptr(), value.beta.data_ptr()
            described += value.theta.dtype, value.alpha.dtype, value.beta.dtype, theta & 15, alpha & 15, beta & 15
            described.append(value.plan)
            value = theta, alpha, beta, _bits(value.plan)
        elif type(value) is list:
            described.append(len(value))
            value = tuple(_addresses(value, described, copies))
        else:
            described.append(value)
        bound.append(value)
    return bound


def _typed(value: Any) -> Any:
    if isinstance(value, Tensor):
        value, layout = _in_rows(value)
        return Matrix(value, *layout)
    if isinstance(value, Problem):
        return Scalars(value.theta, value.alpha, value.beta, _bits(value.plan))
    return tuple(map(_typed, value)) if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def _bits(plan: Plan) -> tuple[int, ...]:
    return struct.unpack(f"{len(plan.numbers)}q", struct.pack(f"{len(plan.numbers)}d", *plan.numbers))


def _constant(value: Any, inner: bool = False) -> Any:
    """Triton 3.6 does not treat the items of a constant tuple as constants."""
    if isinstance(value, Plan):
        value = _codes(value)
    if isinstance(value, tuple):
        value = getattr(value, "_make", tuple)(_constant(item, True) for item in value)
        inner = inner and not triton.knobs.runtime.interpret  # there a constant has no length
    return tl.constexpr(value) if inner else value


def _codes(plan: Plan) -> Codes:
    def terms(statistics: dict[int, Statistic]) -> tuple[Term, ...]:
        pairs = ((plane, zip(s.own, s.other, strict=True)) for plane, s in statistics.items())
        return tuple(Term(plan.planes.index(plane), *pair) for plane, each in pairs for pair in each)

    groups = map(terms, (dict(enumerate(plan.statistics)), plan.pulls_on_a, plan.pulls_on_b))
    return Codes(plan.intersection, plan.difference, plan.model, plan.options.straight_through, plan.planes, *groups)


def tiles(*sizes_and_tiles: tuple[int, int]) -> int:
    return prod([-(-size // tile) for size, tile in sizes_and_tiles])


def fit(size: int, least: int, most: int) -> int:
    """The power of two in least..most that covers `size` most closely."""
    return max(least, min(most, 1 << (size - 1).bit_length()))
