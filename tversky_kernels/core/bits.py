"""0/1 vectors: packed into words, or as the positions of their ones."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tversky_kernels.core.blocks import slices
from tversky_kernels.core.ids import Ids
from tversky_kernels.core.ragged import Ragged, rows_at
from tversky_kernels.core.room import stacked
from tversky_kernels.core.stored import Stored, own_rows

WORD_BITS = 64
INDEX = "index."  # before the name of each of the index's tensors in a file


class Bits:
    """Vectors of `n_bits` positions, made by the functions of `tk.binary`. Treat the tensors as read-only."""

    words: Tensor  # int64 [..., words]: position p is bit p % 64 of word p // 64, and padding bits are 0
    counts: Tensor  # int32 [...]: each vector's number of ones
    n_bits: int
    ids: Ids | None  # one for each vector, row by row
    index: dict[str, Tensor]  # what the CPU backend derives for searching, once it has

    def __init__(self, words: Tensor, counts: Tensor, n_bits: int, ids: Ids | None = None) -> None:
        needed = torch.int64, (*counts.shape, -(-n_bits // WORD_BITS)), counts.device
        if (words.dtype, words.shape, words.device) != needed or n_bits < 1:
            raise ValueError(
                f"for counts of shape {list(counts.shape)} on {counts.device} and {n_bits} positions, words must be "
                f"int64 {list(needed[1])} there; got {words.dtype} {list(words.shape)} on {words.device}"
            )
        self.words = words
        self._describe(counts, n_bits, ids)

    def _describe(self, counts: Tensor, n_bits: int, ids: Ids | None) -> None:
        if counts.dtype != torch.int32:
            raise ValueError(f"counts must be int32; got {counts.dtype}")
        if ids is not None and len(ids) != counts.numel():
            raise ValueError(f"there are {len(ids)} ids for {counts.numel()} vectors")
        self.counts, self.n_bits, self.ids, self.index = counts, n_bits, ids, {}

    @property
    def shape(self) -> torch.Size:
        """The shape of the unpacked tensor."""
        return torch.Size((*self.counts.shape, self.n_bits))

    @property
    def device(self) -> torch.device:
        return self.counts.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.to_stored().tensors.values())

    def __len__(self) -> int:
        if not (shape := self.counts.shape):
            raise TypeError("a single vector has no len()")
        return shape[0]

    def __getitem__(self, index: Any) -> "Bits":
        """Select vectors. Indices apply to the leading axes only."""
        axes = index if isinstance(index, tuple) else (index,)
        counts = self.counts[axes].contiguous()
        ids = None if self.ids is None else self.ids.take(rows_at(self.counts.shape, index, self.device).flatten())
        return Bits(self.words[(*axes, slice(None))].contiguous(), counts, self.n_bits, ids)

    def with_ids(self, ids: Any) -> Self:
        """The same vectors and index under other ids, or under none."""
        named = object.__new__(type(self))
        vars(named).update(vars(self))
        named._describe(self.counts, self.n_bits, None if ids is None else Ids.of(ids))
        named.index = self.index
        return named

    def to(self, device: torch.device | str) -> "Bits":
        words = self.words.to(torch.device(device))
        return self if words is self.words else Bits(words, self.counts.to(device), self.n_bits, self.ids)

    def unpack(self) -> Tensor:
        """The vectors as a bool tensor [..., n_bits]."""
        bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=self.device)
        return (self.words.contiguous().view(torch.uint8).unsqueeze(-1) & bits).flatten(-2)[..., : self.n_bits] != 0

    def as_rows(self) -> "Bits":
        """The same vectors along one contiguous axis."""
        if self.counts.dim() == 1 and self.words.is_contiguous() and self.counts.is_contiguous():
            return self
        words = self.words.reshape(-1, self.words.shape[-1]).contiguous()
        return Bits(words, self.counts.reshape(-1).contiguous(), self.n_bits, self.ids)

    def dense(self) -> "Bits":
        return self

    def sparse(self) -> "SparseBits":
        rows = self.as_rows().with_ids(None)
        ones = [rows[chunk].unpack().nonzero()[:, 1] for chunk in slices(len(rows), (1 << 22) // self.n_bits)]
        return SparseBits(Ragged.of_lengths(torch.cat(ones), rows.counts), self.counts, self.n_bits, self.ids)

    @staticmethod
    def joined(parts: Sequence["Bits"]) -> "Bits":
        if len(lengths := {part.n_bits for part in parts}) > 1:
            raise ValueError(f"all parts must have the same number of positions; got {sorted(lengths)}")
        rows = [part.as_rows() for part in parts]
        named = [part.ids for part in rows if part.ids is not None]
        if named and (unnamed := [number for number, part in enumerate(rows) if part.ids is None and len(part)]):
            raise ValueError(f"part {unnamed[0]} has no ids, but other parts have: give it some with `with_ids`")
        rest = torch.cat([part.counts for part in rows]), lengths.pop(), Ids.joined(named) if named else None
        if any(isinstance(part, SparseBits) for part in rows):
            return SparseBits(Ragged.joined([part.sparse().ones for part in rows]), *rest)
        return Bits(stacked([part.words for part in rows]), *rest)

    def _vectors(self) -> dict[str, Tensor]:
        return {"words": self.words}

    def to_stored(self) -> Stored:
        tensors = self._vectors() | {"counts": self.counts} | ({} if self.ids is None else self.ids.to_tensors())
        return Stored(tensors | {INDEX + name: x for name, x in self.index.items()}, {"n_bits": self.n_bits})

    @staticmethod
    def from_stored(stored: Stored) -> "Bits":
        tensors = stored.tensors
        rest = tensors["counts"], stored.facts["n_bits"], Ids.from_tensors(tensors)
        if "positions" in tensors:
            bits: Bits = SparseBits(Ragged(tensors["positions"], tensors["starts"]), *rest)
        else:
            bits = Bits(tensors["words"], *rest)
        bits.index = {name.removeprefix(INDEX): x for name, x in tensors.items() if name.startswith(INDEX)}
        return bits

    def __getstate__(self) -> dict[str, Any]:
        return {name: own_rows(x) if isinstance(x, Tensor) else x for name, x in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"ids": None, "index": {}} | state)
        vars(self).pop("cache", None)  # release 0.1.0's sketches

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)}, device='{self.device}')"


class SparseBits(Bits):
    """`Bits` that have `ones` in place of `words`."""

    ones: Ragged  # int64: each vector's positions, ascending

    def __init__(self, ones: Ragged, counts: Tensor, n_bits: int, ids: Ids | None = None) -> None:
        if len(ones) != counts.numel() or {ones.values.dtype, ones.starts.dtype} != {torch.int64}:
            raise ValueError(f"ones must be int64, with a row for each of the {counts.numel()} counts")
        self.ones = ones
        self._describe(counts, n_bits, ids)

    def __getitem__(self, index: Any) -> "SparseBits":
        counts, rows = self.counts[index].contiguous(), rows_at(self.counts.shape, index, self.device).flatten()
        return SparseBits(self.ones.take(rows), counts, self.n_bits, None if self.ids is None else self.ids.take(rows))

    def to(self, device: torch.device | str) -> "SparseBits":
        counts = self.counts.to(torch.device(device))
        return self if counts is self.counts else SparseBits(self.ones.to(counts.device), counts, self.n_bits, self.ids)

    def unpack(self) -> Tensor:
        return self.dense().unpack()

    def as_rows(self) -> "SparseBits":
        return self if self.counts.dim() == 1 else SparseBits(self.ones, self.counts.flatten(), self.n_bits, self.ids)

    def dense(self) -> Bits:
        words = words_of(self.ones.owners(), self.ones.values, len(self.ones), self.n_bits)
        return Bits(words.view(*self.counts.shape, words.shape[1]), self.counts, self.n_bits, self.ids)

    def sparse(self) -> "SparseBits":
        return self

    def _vectors(self) -> dict[str, Tensor]:
        return {"positions": self.ones.values, "starts": self.ones.starts}


def words_of(rows: Tensor, positions: Tensor, count: int, n_bits: int) -> Tensor:
    """`count` vectors with a one at each (row, position). No pair comes twice."""
    words = positions.new_zeros((count, -(-n_bits // WORD_BITS)))
    words.view(-1).index_add_(0, rows * words.shape[1] + positions // WORD_BITS, 1 << positions % WORD_BITS)
    return words


Bits.__module__ = SparseBits.__module__ = "tversky_kernels.binary.bits"  # where pickles look for them
torch.serialization.add_safe_globals([Bits, SparseBits])
