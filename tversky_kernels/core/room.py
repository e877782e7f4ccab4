"""Tensors with a file behind them, which may be larger than memory."""

import json
import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

_MEMORY = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if hasattr(os, "sysconf") else inf
MOST_IN_MEMORY = _MEMORY / 4  # bytes of one tensor
# Without MAP_NORESERVE, which Python names from 3.13 on, Linux refuses a private mapping larger than memory.
_PRIVATE = {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8}


def spilled(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Room in a nameless temporary file, for a tensor that is too large for memory."""
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size <= MOST_IN_MEMORY:
        return None
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a full disk is an error now, and would be a crash later
            os.posix_fallocate(file.fileno(), 0, size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(*shape)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, with room for any size."""
    first = parts[0]
    return torch.cat(list(parts), out=spilled((sum(map(len, parts)), *first.shape[1:]), first.dtype, first.device))


def aligning(tensors: dict[str, Tensor], metadata: dict[str, str]) -> dict[str, str]:
    """The metadata, padded so that safetensors starts the largest tensor on a cache line. It aligns only to 8 bytes."""
    names, offset = {dtype: name for name, dtype in _DTYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": metadata | {"padding": ""}}
    for name, x in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        header[name] = {"dtype": names.get(x.dtype), "shape": x.shape, "data_offsets": [offset, offset + x.nbytes]}
        offset += x.nbytes
    start = header[max(tensors, key=lambda name: tensors[name].nbytes)]["data_offsets"][0]
    return metadata | {"padding": " " * (-(8 + len(json.dumps(header, separators=(",", ":"))) + start) % 64)}


def mapped(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of a valid safetensors file of any size. Writing to a tensor never changes the file."""
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, **_PRIVATE)
    start = 8 + int.from_bytes(memory[:8], "little")
    header, tensors = json.loads(memory[8:start]), {}
    metadata = header.pop("__metadata__", {})
    for name, entry in header.items():
        dtype, shape, offset = _DTYPES[entry["dtype"]], entry["shape"], start + entry["data_offsets"][0]
        tensors[name] = (
            torch.frombuffer(memory, dtype=dtype, count=prod(shape), offset=offset).view(shape)
            if prod(shape)
            else torch.empty(shape, dtype=dtype, device="cpu")
        )
    return tensors, metadata
