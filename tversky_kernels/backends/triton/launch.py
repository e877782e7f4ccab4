"""What every launch needs to know about the card and the dtype."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Hardware(NamedTuple):
    shared_bytes: int
    processors: int


def hardware_of(device: torch.device) -> Hardware:
    if triton.knobs.runtime.interpret:
        return Hardware(99 << 10, 4)
    if device.type != "cuda":
        raise RuntimeError(f"the 'triton' backend needs GPU tensors, or TRITON_INTERPRET=1; got tensors on {device}")
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Hardware(properties["max_shared_mem"], properties["multiprocessor_count"])


def launch(kernel: Any, programs: int, first: Tensor, *args: Any, **constants: Any) -> None:
    """Triton launches on the current GPU, which need not be the tensors'."""
    guard: AbstractContextManager[Any] = torch.cuda.device(first.device) if first.is_cuda else nullcontext()
    constants = {name: _wrapped(value) if isinstance(value, tuple) else value for name, value in constants.items()}
    with guard:
        kernel[(programs,)](first, *args, enable_fp_fusion=True, **constants)


@cache
def _wrapped(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton 3.6 does not treat the items of a constant tuple as constants."""
    return tuple(_wrapped(value) if isinstance(value, tuple) else tl.constexpr(value) for value in values)


def tiles(*sizes_and_tiles: tuple[int, int]) -> int:
    count = 1
    for size, tile in sizes_and_tiles:
        count *= -(-size // tile)
    return count


def fit(size: int, least: int, most: int) -> int:
    """The power of two in least..most that covers `size` most closely."""
    return max(least, min(most, 1 << (size - 1).bit_length()))


def wide(dtype: torch.dtype) -> Any:
    return tl.float64 if dtype == torch.float64 else tl.float32


def precision(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
