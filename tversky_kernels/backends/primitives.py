"""What a backend supplies. Tensors are not empty, and the problem's a and b are projections."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tversky_kernels.backends.binary import Engine
from tversky_kernels.backends.ranking import Ranking
from tversky_kernels.core.plan import Kinds, Statistic
from tversky_kernels.core.softmax import Labels, RowSums, RowWeights, softmax
from tversky_kernels.core.values import Problem


class CannotStart(RuntimeError):
    """A backend, or one of its kernels, cannot be loaded or compiled here."""


class Side(NamedTuple):
    p: Tensor
    operands: Mapping[Kinds, Tensor]


class Pulled(NamedTuple):
    """The gradient of some operands, side by side."""

    kinds: Kinds
    grad: Tensor


class WithScalars(NamedTuple):
    grad: Tensor
    scalar_rows: Tensor | None  # [parts, 3]: the scalars' gradients, still to be added up


class _OnDemand(dict[Kinds, Tensor]):
    def __init__(self, make: Callable[[Kinds], Tensor]) -> None:
        self.make = make

    def __missing__(self, kinds: Kinds) -> Tensor:
        return self.setdefault(kinds, self.make(kinds))


class Primitives(ABC):
    block_scores = 1 << 22  # how many scores the loss and top-k hold at a time

    def binary(self) -> Engine:
        return Engine(self)

    def ranking(self, k: int) -> Ranking:
        return Ranking(k)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size=shape, dtype=dtype, device=device)

    def buffer(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Memory that only the backend sees, so its rows may be padded."""
        return self.empty(shape, dtype, device)

    def gradient_dtype(self, problem: Problem) -> torch.dtype:
        """The gradients of a ratio's sums, or of a mean loss's logits, are too small for float16."""
        dtype = self.operand_dtype(problem)
        return torch.float32 if dtype == torch.float16 else dtype

    def sides(self, problem: Problem, of_a: Iterable[Statistic], of_b: Iterable[Statistic]) -> tuple[Side, Side]:
        """a and b, each with at least the `own` operands of its statistics."""
        a, b = (Side(p, _OnDemand(partial(self.operands, p, problem=problem))) for p in (problem.a, problem.b))
        return a, b

    def matmul_into(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        out.copy_(self.matmul(x, y))

    def matmul_add(self, total: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return total.add_(self.matmul(x, y))

    def add_up(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The sum of the rows, in `dtype` or wider."""
        return rows.sum(0)

    def softmax(
        self, out: RowSums, logits: Tensor, labels: Labels, weights: RowWeights | None, problem: Problem
    ) -> Tensor:
        """Fill `out`, and with `weights` return the logits' gradient. It may overwrite them."""
        for row, values in zip(out, softmax(logits, labels, weights), strict=True):
            row.copy_(values)
        return logits

    @abstractmethod
    def operand_dtype(self, problem: Problem) -> torch.dtype:
        """The dtype in which the products over features run."""

    @abstractmethod
    def matmul(
        self, x: Tensor, y: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0, bias: Tensor | None = None
    ) -> Tensor:
        """scale·x·yᵀ + bias, for x and y of any strides. With no `dtype`, the backend picks one."""

    @abstractmethod
    def operands(self, p: Tensor, kinds: Kinds, problem: Problem) -> Tensor:
        """`formulas.operand` of each kind, side by side: [..., rows, kinds·K]."""

    @abstractmethod
    def chain(self, pulled: Iterable[Pulled], p: Tensor, problem: Problem, dtype: torch.dtype) -> WithScalars:
        """A whole side's scaled `formulas.operand_backward`, in `dtype` or wider. It may overwrite what was pulled."""

    @abstractmethod
    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        """out[i, j] = Σ_k `formulas.feature_term`."""

    @abstractmethod
    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        """out[i, k] = Σ_j `formulas.feature_term_backward`. `grad` may be transposed."""

    @abstractmethod
    def finish(self, sums: Tensor, problem: Problem, dtype: torch.dtype) -> Tensor:
        """scale·score + bias, or the three measures."""

    @abstractmethod
    def finish_backward(self, grad: Tensor, sums: Tensor, problem: Problem) -> WithScalars:
        """The sums' gradients, in `gradient_dtype` and not yet scaled."""
