"""From users' arrays to `Bits`, a few rows at a time, so that a memory-mapped file is never held twice."""

import operator
from collections.abc import Callable
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import Engine
from tversky_kernels.binary.running import run, untraced
from tversky_kernels.core.bits import WORD_BITS, Bits
from tversky_kernels.core.blocks import slices
from tversky_kernels.core.options import check_choice

CHUNK_ELEMENTS = 1 << 20
# A word of eight 0/1 bytes, times this, has them as the bits of its top byte.
_GATHER_BITS = 0x0102040810204080


@untraced
def pack(x: Any) -> Bits:
    """Pack 0/1 or bool values [..., positions] from a tensor, a NumPy array or a list."""
    if isinstance(x, Bits):
        return x
    x = _as_array(x)
    n_bits = x.shape[-1]

    def write(out: Tensor, chunk: Any) -> None:
        ones = chunk == 1
        valid = ones | (chunk == 0)
        if not valid.all():
            raise ValueError(
                f"a binary vector holds only 0 and 1; got {chunk[~valid][:1].tolist()[0]!r}. "
                "For bytes that hold eight positions each, use from_bytes"
            )
        padded = out.new_zeros((len(out), 8 * out.shape[1]))
        padded[:, :n_bits] = torch.as_tensor(ones, device=out.device)
        out.copy_(padded.view(torch.int64) * _GATHER_BITS >> 56)

    return _fill(x, n_bits, write)


@untraced
def from_bytes(packed: Any, n_bits: int | None = None, bitorder: Literal["little", "big"] = "little") -> Bits:
    """Copy uint8 values [..., bytes] that hold eight positions each. Positions from `n_bits` on are dropped.

    With "little", a byte's lowest bit is its first position. `numpy.packbits` defaults to "big".
    """
    check_choice("bitorder", bitorder, ("little", "big"))
    packed = _as_array(_with_bytes_as_arrays(packed))
    if packed.dtype != (torch.uint8 if isinstance(packed, Tensor) else np.uint8):
        raise TypeError(f"packed must be uint8; got {packed.dtype}")
    length = 8 * packed.shape[-1] if n_bits is None else operator.index(n_bits)
    if not 1 <= length <= 8 * packed.shape[-1]:
        raise ValueError(f"n_bits must be from 1 to {8 * packed.shape[-1]}, the bits in a row; got {n_bits}")
    used = -(-length // 8)

    def write(out: Tensor, chunk: Any) -> None:
        part = chunk[:, :used] if isinstance(chunk, Tensor) else torch.from_numpy(np.array(chunk[:, :used]))
        if bitorder == "big":
            for shift, mask in (4, 0x0F), (2, 0x33), (1, 0x55):
                part = (part & mask) << shift | part >> shift & mask
        out[:, :used], out[:, used:] = part, 0
        out[:, used - 1] &= 0xFF >> -length % 8

    return _fill(packed, length, write)


def _with_bytes_as_arrays(x: Any) -> Any:
    """NumPy would read `bytes` as text, and Python's integers as 64 bits wide."""
    if isinstance(x, (list, tuple)):
        return [_with_bytes_as_arrays(item) for item in x]
    if isinstance(x, (bytes, bytearray)):
        return np.frombuffer(x, np.uint8)
    return np.uint8(x) if isinstance(x, int) and 0 <= x < 256 else x


def _as_array(x: Any) -> Any:
    if not isinstance(x, Tensor):
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise ValueError("all vectors must have the same length") from error
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"binary vectors must be [..., positions] with at least one position; got {list(x.shape)}")
    return x


def _fill(x: Any, n_bits: int, write: Callable[[Tensor, Any], None]) -> Bits:
    """`write(out, chunk)` turns rows of x into rows of bytes."""
    leading, device = tuple(x.shape[:-1]), x.device if isinstance(x, Tensor) else torch.device("cpu")
    rows = x.reshape(prod(leading), x.shape[-1])

    def job(engine: Engine) -> Bits:
        words = engine.backend.empty((len(rows), -(-n_bits // WORD_BITS)), torch.int64, device)
        counts = words.new_empty(len(rows), dtype=torch.int32)
        for chunk in slices(len(rows), CHUNK_ELEMENTS // x.shape[-1]) if len(rows) else ():
            write(words[chunk].view(torch.uint8), rows[chunk])
            engine.count(counts[chunk], words[chunk])
        return Bits(words.view(*leading, words.shape[1]), counts.view(leading), n_bits)

    return run(device, job, packing=True)
