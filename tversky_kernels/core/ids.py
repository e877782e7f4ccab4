"""The names of a library's vectors, held in tensors so that a file of them is mapped and not parsed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.core.ragged import Ragged, rows_at

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False, repr=False)
class Ids:
    """`ids[row]` is a string or an integer, and `ids[rows]` a NumPy array of them."""

    held: Tensor | Ragged  # int64, or UTF-8 bytes

    @classmethod
    def of(cls, ids: Any) -> "Ids":
        if isinstance(ids, Ids):
            return ids
        if isinstance(ids, (str, bytes, set, frozenset, dict)) or not hasattr(ids, "__iter__"):
            raise TypeError(f"ids must be a sequence of strings or of integers; got {type(ids).__name__}")
        every = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        kind: type = str if every and isinstance(every[0], str) else Integral
        if not all(issubclass(found, kind) for found in set(map(type, every))):
            row = next(row for row, one in enumerate(every) if not isinstance(one, kind))
            raise TypeError(f"ids must be all strings or all integers; row {row} has {every[row]!r}")
        if kind is str:
            return cls.of_bytes([one.encode() for one in every])
        try:
            return cls(torch.from_numpy(np.array(list(map(int, every)), np.int64)))
        except OverflowError:
            row = next(row for row, one in enumerate(every) if not -(2**63) <= one < 2**63)
            raise ValueError(f"the id of row {row} does not fit in int64: give the ids as strings") from None

    @classmethod
    def of_bytes(cls, encoded: Sequence[bytes]) -> "Ids":
        text, lengths = np.frombuffer(b"".join(encoded), np.uint8), np.fromiter(map(len, encoded), np.int64)
        return cls(Ragged.of_lengths(torch.from_numpy(text.copy()), torch.from_numpy(lengths)))

    @classmethod
    def joined(cls, parts: Sequence["Ids"]) -> "Ids":
        held: list[Any] = [part.held for part in parts if len(part)] or [parts[0].held]
        if len({isinstance(one, Ragged) for one in held}) > 1:
            raise ValueError("some parts have strings as ids, and others integers")
        return cls(Ragged.joined(held) if isinstance(held[0], Ragged) else torch.cat(held))

    @property
    def nbytes(self) -> int:
        return self.held.nbytes

    def __len__(self) -> int:
        return len(self.held)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            index = np.asarray(index.cpu() if isinstance(index, Tensor) else index)
            if (index < 0).any():
                raise IndexError(f"index {index.min()} has no id: a search gives −1 for a place that no target fills")
        rows = rows_at((len(self),), index, _CPU)
        found = np.asarray(self.take(rows.flatten())).reshape(rows.shape)
        return found if found.ndim else found.item()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        found = np.array(self.tolist(), object) if isinstance(self.held, Ragged) else self.held.numpy().copy()
        return np.asarray(found, dtype)

    def tolist(self) -> list[Any]:
        if isinstance(self.held, Tensor):
            return self.held.tolist()
        text = self.held.values.numpy().tobytes()
        return [text[start:stop].decode() for start, stop in pairwise(self.held.starts.tolist())]

    def take(self, rows: Tensor) -> "Ids":
        return Ids(self.held.take(rows.cpu()))

    def to_tensors(self) -> dict[str, Tensor]:
        held = self.held
        return {"ids": held} if isinstance(held, Tensor) else {"ids": held.values, "id_starts": held.starts}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Ids | None":
        if "ids" not in tensors:
            return None
        return cls(Ragged(tensors["ids"], tensors["id_starts"]) if "id_starts" in tensors else tensors["ids"])

    def __repr__(self) -> str:
        return f"Ids([{', '.join(map(repr, self[:3].tolist()))}{f', … {len(self):,} in all' * (len(self) > 3)}])"


torch.serialization.add_safe_globals([Ids])
