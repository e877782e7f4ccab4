"""Targets that were projected once."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tversky_kernels.core.stored import Stored, own_rows
from tversky_kernels.core.torch_private import assert_on_device, is_ordinary, version_of

STALE = "b was prepared with another feature bank, or before this one changed: prepare it again"
# For targets on a GPU, the state of the bank that was last found equal to theirs.
_matched: WeakKeyDictionary["Prepared", tuple[int, int]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Prepared:
    """A snapshot of targets' projections and of the bank behind them. Nothing in it changes or gets a gradient."""

    projections: Tensor
    features: Tensor | None
    normalize: bool

    def __len__(self) -> int:
        return len(self.projections)

    def __getitem__(self, index: Any) -> "Prepared":
        """Select targets. Indices apply to the leading axes only, and one target stays a table of one row."""
        rows = self.projections[(*(index if isinstance(index, tuple) else (index,)), slice(None))]
        return replace(self, projections=torch.atleast_2d(rows))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"projections": own_rows(self.projections)}

    def to(self, *args: Any, **kwargs: Any) -> "Prepared":
        features = None if self.features is None else self.features.to(*args, **kwargs)
        return Prepared(self.projections.to(*args, **kwargs), features, self.normalize)

    def check_bank(self, bank: Tensor) -> None:
        """A GPU is only asked again, and so waited for, when the bank's address or version has changed."""
        held = self.features
        if held is None or held.shape != bank.shape or held.device != bank.device:
            return  # the call itself names these
        if torch.compiler.is_compiling():
            if assert_on_device:
                assert_on_device(_alike(held, bank), STALE)
        elif is_ordinary(held, bank):
            state = None if bank.is_cpu else (bank.data_ptr(), version_of(bank))
            if (state is None or _matched.get(self) != state) and not _same_bank(held, bank):
                raise ValueError(STALE)
            if state is not None:
                _matched[self] = state

    @classmethod
    def joined(cls, parts: Sequence["Prepared"]) -> "Prepared":
        first = parts[0]
        for index, part in enumerate(parts):
            ours, theirs = first.features, part.features
            alike = ours is theirs if ours is None or theirs is None else _same_bank(ours, theirs)
            if not alike or part.normalize != first.normalize:
                raise ValueError(f"part {index} was prepared with another feature bank or `normalize` than part 0")
            if (part.projections.dtype, part.projections.shape[1:]) != (
                first.projections.dtype,
                first.projections.shape[1:],
            ):
                raise ValueError(f"part {index} has another dtype or width than part 0")
        return replace(first, projections=torch.cat([part.projections for part in parts]))

    def to_stored(self) -> Stored:
        bank = {} if self.features is None else {"features": self.features}
        return Stored({"projections": self.projections} | bank, {"normalize": self.normalize, "has_bank": bool(bank)})

    @classmethod
    def from_stored(cls, stored: Stored) -> "Prepared":
        bank = stored.tensors["features"] if stored.facts["has_bank"] else None
        return cls(stored.tensors["projections"], bank, stored.facts["normalize"])


Prepared.__module__ = "tversky_kernels.functional"  # where pickles look for it
torch.serialization.add_safe_globals([Prepared])


def _alike(x: Tensor, y: Tensor) -> Tensor:
    narrow = min(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
    return ((x.to(narrow) == y.to(narrow)) | x.isnan()).all()


def _same_bank(x: Tensor, y: Tensor) -> bool:
    if x.shape != y.shape:
        return False
    # Every call on a CPU comes here, and `torch.equal` would take longer than projecting a query.
    comparable = x.is_cpu and y.is_cpu and x.dtype == y.dtype and x.is_contiguous() and y.is_contiguous()
    return (comparable and y.data_ptr() != 0 and _memcmp()(x.data_ptr(), y.data_ptr(), x.nbytes) == 0) or bool(
        _alike(x, y)
    )


@cache
def _memcmp() -> Any:
    function = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    return function
