"""Packed 0/1 vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tversky_kernels.core.stored import Stored

WORD_BITS = 64


@dataclass(frozen=True, eq=False, repr=False)
class Bits:
    """Vectors of `n_bits` positions, made by `pack` or `from_bytes`. Treat the tensors as read-only."""

    words: Tensor  # int64 [..., words]: position p is bit p % 64 of word p // 64, and padding bits are 0
    counts: Tensor  # int32 [...]: each vector's number of ones
    n_bits: int
    cache: dict[str, Tensor] = field(default_factory=dict)  # what a backend derives from the words for searching

    @property
    def shape(self) -> torch.Size:
        """The shape of the unpacked tensor."""
        return torch.Size((*self.counts.shape, self.n_bits))

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.words, self.counts, *self.cache.values()))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: Any) -> "Bits":
        """Select vectors. Indices apply to the leading axes only."""
        index = index if isinstance(index, tuple) else (index,)
        counts = self.counts[index]
        return Bits(self.words[(*index, slice(None))], counts, self.n_bits)

    def to(self, device: torch.device | str) -> "Bits":
        words = self.words.to(torch.device(device))
        return self if words is self.words else Bits(words, self.counts.to(device), self.n_bits)

    def unpack(self) -> Tensor:
        """The vectors as a bool tensor [..., n_bits]."""
        bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=self.device)
        return (self.words.contiguous().view(torch.uint8).unsqueeze(-1) & bits).flatten(-2)[..., : self.n_bits] != 0

    def as_rows(self) -> "Bits":
        """The same vectors along one contiguous axis."""
        if self.counts.dim() == 1 and self.words.is_contiguous() and self.counts.is_contiguous():
            return self
        words = self.words.reshape(-1, self.words.shape[-1]).contiguous()
        return Bits(words, self.counts.reshape(-1).contiguous(), self.n_bits)

    @classmethod
    def joined(cls, parts: Sequence["Bits"]) -> "Bits":
        if len(lengths := {part.n_bits for part in parts}) > 1:
            raise ValueError(f"all parts must have the same number of positions; got {sorted(lengths)}")
        rows = [part.as_rows() for part in parts]
        return cls(torch.cat([part.words for part in rows]), torch.cat([part.counts for part in rows]), lengths.pop())

    def to_stored(self) -> Stored:
        return Stored({"words": self.words, "counts": self.counts}, {"n_bits": self.n_bits})

    @classmethod
    def from_stored(cls, stored: Stored) -> "Bits":
        return cls(stored.tensors["words"], stored.tensors["counts"], stored.facts["n_bits"])

    def __repr__(self) -> str:
        return f"Bits(shape={list(self.shape)}, device='{self.device}')"


Bits.__module__ = "tversky_kernels.binary.bits"  # where pickles look for it
torch.serialization.add_safe_globals([Bits])
