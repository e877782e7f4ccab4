"""Binary scores a block at a time, in plain PyTorch. The other backends replace the steps that they do faster.

Every engine computes a score in float64 and rounds it once. Both sides are non-empty rows of `Bits`.
"""

from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib import import_module
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from tversky_kernels import backends, formulas
from tversky_kernels.backends.base import Backend
from tversky_kernels.backends.ranking import joined
from tversky_kernels.binary.bits import Bits
from tversky_kernels.ops.blocks import blocks
from tversky_kernels.ops.library import under_transform

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Weighting(NamedTuple):
    theta: float
    alpha: float
    beta: float
    model: int


COMMON = Weighting(1.0, 0.0, 0.0, formulas.CONTRAST)


def measures_of(common: Tensor, u: Bits, v: Bits) -> tuple[Tensor, Tensor, Tensor]:
    return common, u.counts[:, None] - common, v.counts - common


def weighted_measures(u: Bits, v: Bits, weights: Tensor, product: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Three sums, because a total minus the common part would lose a small weight beside a large one."""
    in_u, in_v = u.unpack(), v.unpack().double()
    return product(in_u * weights, in_v), product(in_u * weights, 1 - in_v), product(~in_u * weights, in_v)


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def count(self, out: Tensor, words: Tensor) -> None:
        ones = words.view(torch.uint8)
        for shift, mask in (1, 0x55), (2, 0x33), (4, 0x0F):
            ones = (ones & mask) + (ones >> shift & mask)
        torch.sum(ones, 1, dtype=torch.int32, out=out)

    def block(self, u: Bits, v: Bits, weighting: Weighting, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        if weights is None:
            measured = measures_of(self.backend.matmul(u.unpack().float(), v.unpack().float()).double(), u, v)
        else:
            measured = weighted_measures(u, v, weights, self.backend.matmul)
        return formulas.score(measured, weighting.model, *weighting[:3], 0.0).to(dtype)

    def held_per_vector(self, u: Bits, weights: Tensor | None) -> int:
        """How many numbers `block` makes of each vector."""
        return u.n_bits

    def _blocks(
        self, u: Bits, v: Bits, weighting: Weighting, weights: Tensor | None, dtype: torch.dtype
    ) -> Iterator[tuple[slice, Iterator[tuple[slice, Tensor]]]]:
        rows, columns = blocks(len(u), len(v), self.held_per_vector(u, weights), self.backend.block_scores)

        def along(part: Bits) -> Iterator[tuple[slice, Tensor]]:
            return ((j, self.block(part, v[j], weighting, weights, dtype)) for j in columns)

        return ((i, along(u[i])) for i in rows)

    def similarity(self, u: Bits, v: Bits, weighting: Weighting, weights: Tensor | None) -> Tensor:
        if self.held_per_vector(u, weights) == 1:
            return self.block(u, v, weighting, weights, torch.float32)
        out = u.words.new_empty((len(u), len(v)), dtype=torch.float32)
        for i, row in self._blocks(u, v, weighting, weights, torch.float32):
            for j, scores in row:
                out[i, j] = scores
        return out

    def topk(self, u: Bits, v: Bits, k: int, weighting: Weighting, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        rankings = []
        for _, row in self._blocks(u, v, weighting, weights, torch.float32):
            rankings.append(self.backend.ranking(k))
            for j, scores in row:
                rankings[-1].offer(scores, j.start)
        return joined(rankings)

    def search(
        self, u: Bits, v: Bits, least: float, weighting: Weighting, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """row·len(v) + column and the float32 score of each pair that scores `least` or more, in any order."""
        pairs, values = [], []
        for i, row in self._blocks(u, v, weighting, weights, torch.float64):
            for j, scores in row:
                rows, columns = (scores >= least).nonzero(as_tuple=True)
                pairs.append((rows + i.start) * len(v) + columns + j.start)
                values.append(scores[rows, columns].float())
        return torch.cat(pairs), torch.cat(values)


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep autocast, which would round the counts, and `torch.compile` out of a public function."""

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(run)(*args, **kwargs)
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    return run


def engine_for(device: torch.device) -> Engine:
    # Under `torch.func`, even new tensors are wrappers with no memory for a kernel to read.
    return _load("torch" if under_transform() else backends.backend_for(device), device)


@cache
def _load(name: str, device: torch.device) -> Engine:
    backend = backends.get(name, device)
    return (
        Engine(backend) if name == "torch" else import_module(f"{backends.__name__}.{name}.binary").load_engine(backend)
    )
