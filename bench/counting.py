"""What a call would do on an H100, counted on meta tensors: kernels, bytes moved and memory held. None is a timing.

A kernel is a Triton launch or a PyTorch op that computes. Its bytes are each of its tensors once, which ignores both
caches and second reads.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tversky_kernels import backends
from tversky_kernels.backends.triton.backend import TritonBackend
from tversky_kernels.backends.triton.launch import Hardware
from tversky_kernels.backends.triton.totals import totals_kernel

H100 = Hardware(227 << 10, 132)
ALLOCATIONS = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view", "lift_fresh"}
FILLS = {"zeros_like", "ones_like", "new_zeros", "new_ones", "fill_", "zero_", "full_like", "nll_loss_backward"}
LOOKUPS = {"gather", "scatter_", "index", "nll_loss_forward"}  # they touch only what they index
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}


class Kernel(NamedTuple):
    name: str
    bytes: int
    arguments: dict  # of a Triton launch, with its "programs"; of a product, its three matrices


@dataclass
class Count:
    kernels: list[Kernel] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def bytes(self) -> int:
        return sum(kernel.bytes for kernel in self.kernels)


def _tensors(*trees) -> list[torch.Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


def _bytes(x: torch.Tensor) -> int:
    return x.itemsize * torch.Size(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride).numel()


class _Counting(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self.count, self.held = count, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "tversky_kernels":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if name == "nonzero":  # how many hits there are cannot be known
            out = args[0].new_empty((100, args[0].dim()), dtype=torch.int64)
        else:  # PyTorch 2.11 has no meta kernel for a product with a wider result
            out = kwargs["out"] if op._overloadname == "dtype_out" else op(*args, **kwargs)
        inputs, outputs = _tensors(args), _tensors(out)
        if op.is_view or not outputs or not outputs[0].is_meta:
            return out
        for x in outputs:
            if not op._schema.is_mutable and name != "_unsafe_view":
                self.held[x.untyped_storage()] = x.untyped_storage().nbytes()
        self.count.peak_bytes = max(self.count.peak_bytes, sum(self.held.values()))
        if name in ALLOCATIONS or not any(x.numel() for x in outputs):
            return out
        if name in FILLS:
            inputs = []
        elif name == "copy_" or (name in PRODUCTS and kwargs.get("beta") == 0):
            inputs = inputs[1:]
        moved = 3 * min(map(_bytes, inputs[1:])) if name in LOOKUPS else sum(map(_bytes, inputs + outputs))
        matrices = {"x": inputs[-2], "y": inputs[-1], "out": out} if name in PRODUCTS else {}
        self.count.kernels.append(Kernel(name, moved, {n: _outline(x) for n, x in matrices.items()}))
        return out


class Outline(NamedTuple):
    shape: tuple[int, ...]
    aligned: bool  # whether its rows start on multiples of 16 bytes


def _outline(x: torch.Tensor) -> Outline:
    steps = [
        x.storage_offset(),
        *(stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 != stride),
    ]
    return Outline(tuple(x.shape), all(step * x.itemsize % 16 == 0 for step in steps))


@contextmanager
def on_card(hardware: Hardware) -> Iterator[Count]:
    """Meta tensors go to the Triton backend, by the path that a GPU's tensors take."""
    backend, found = TritonBackend(hardware), Count()
    with (
        patch.object(backends, "get", lambda name, device: backend),
        patch("tversky_kernels.ops.scores.is_ordinary", lambda *tensors: True),
        _Counting(found),
    ):
        yield found


def count(call: Callable[[], object]) -> Count:
    def record(kernel, *args, grid, **options) -> None:
        named = dict(zip(kernel.arg_names, args, strict=True))
        if kernel.__name__ == "candidates_kernel":  # it reads a score for each key, and no others
            args = named["keys"], torch.empty_like(named["keys"].pointer, dtype=torch.float32), named["chosen"]
        moved = sum({id(x): _bytes(x) for x in _tensors(args)}.values())
        plain = {name: value for name, value in named.items() if not _tensors(value)}
        found.kernels.append(Kernel(kernel.__name__, moved, plain | {"programs": grid[0]}))

    with on_card(H100) as found, patch.object(type(totals_kernel), "run", record):
        call()
    return found
