"""Rows of different lengths, end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels.core.room import stacked
from tversky_kernels.core.stored import own_rows


@dataclass(frozen=True, eq=False)
class Ragged:
    values: Tensor
    starts: Tensor  # int64 [rows + 1]: row i is values[starts[i]:starts[i + 1]]

    @classmethod
    def of_lengths(cls, values: Tensor, lengths: Tensor) -> "Ragged":
        return cls(values, F.pad(lengths.cumsum(0), (1, 0)))

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        return cls.of_lengths(stacked([part.values for part in parts]), torch.cat([p.starts.diff() for p in parts]))

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.starts.nbytes

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getstate__(self) -> dict[str, Tensor]:
        return {name: own_rows(tensor) for name, tensor in vars(self).items()}

    def owners(self) -> Tensor:
        """The row of each value."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))

    def take(self, rows: Tensor) -> "Ragged":
        first = self.starts[rows]
        lengths = self.starts[rows + 1] - first
        moved = torch.repeat_interleave(first + lengths - lengths.cumsum(0), lengths)
        return Ragged.of_lengths(self.values[moved.add_(torch.arange(len(moved), device=moved.device))], lengths)

    def to(self, device: torch.device) -> "Ragged":
        return Ragged(self.values.to(device), self.starts.to(device))


def rows_at(shape: Sequence[int], index: Any, device: torch.device) -> Tensor:
    """`arange(size).view(shape)[index]`, which for a table takes memory only for the rows that are chosen."""
    if len(shape) == 1 and isinstance(index, slice):
        chosen = range(shape[0])[index]
        return torch.arange(len(chosen), device=device) * chosen.step + chosen.start
    if len(shape) == 1 and isinstance(index, (int, list, np.integer, np.ndarray, Tensor)):
        rows = torch.as_tensor(index if isinstance(index, Tensor) else np.array(index), device=device)
        if rows.dtype in (torch.int32, torch.int64):
            if len(outside := rows[(rows < -shape[0]) | (rows >= shape[0])]):
                raise IndexError(f"index {outside[0].item()} is out of bounds for {shape[0]} vectors")
            return rows.long() % max(1, shape[0])
    return torch.arange(prod(shape), device=device).view(shape)[index]


torch.serialization.add_safe_globals([Ragged])
