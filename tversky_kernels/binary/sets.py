"""From the positions of ones to `Bits`: lists of items, and SciPy's and PyTorch's sparse matrices."""

import operator
from itertools import chain
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.binary.running import untraced
from tversky_kernels.core.bits import Bits, SparseBits
from tversky_kernels.core.ragged import Ragged

MOST_POSITIONS = 1 << 32
# Up to this many positions a vector takes at most 512 bytes as words, which are faster to search.
MOST_PACKED = 4096
FOR_COUNTS = 'For counts, use tk.similarity with features=None, intersection="min", difference="excess", model="ratio"'


@untraced
def from_indices(rows: Any, n_bits: int, ids: Any = None) -> Bits:
    """Each row lists the positions of its ones, in any order. A position that comes twice counts once."""
    if not 1 <= operator.index(n_bits) <= MOST_POSITIONS:
        raise ValueError(f"n_bits must be from 1 to 2**32; got {n_bits}")
    device = rows.device if isinstance(rows, Tensor) else torch.device("cpu")
    rows = rows.numpy(force=True) if isinstance(rows, Tensor) else rows
    rows = rows.to_numpy() if hasattr(rows, "to_numpy") else rows
    if isinstance(rows, np.ndarray) and rows.ndim == 2 and rows.dtype.kind in "iu":
        leading, lengths, positions = (len(rows),), np.full(len(rows), rows.shape[1]), rows.ravel()
    else:
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
        single = bool(rows) and isinstance(rows[0], Integral)
        leading, rows = ((), [rows]) if single else ((len(rows),), rows)  # type: ignore[assignment]
        lengths, positions = _listed(rows)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    if len(positions) and not 0 <= positions.min() <= positions.max() < n_bits:
        bad = np.argmax((positions < 0) | (positions >= n_bits))
        raise ValueError(f"row {owners[bad]} lists position {positions[bad]}, but positions are 0 to {n_bits - 1}")
    return _of_pairs(owners, positions.astype(np.int64, copy=False), (*leading, int(n_bits))).to(device).with_ids(ids)


def _listed(rows: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The rows' lengths, and their items end to end."""
    for number, row in enumerate(rows):
        if isinstance(row, (str, bytes)) or not hasattr(row, "__len__"):
            raise TypeError(f"row {number} must list positions; got {row!r}")
    items = list(chain.from_iterable(rows))
    if wrong := {kind for kind in set(map(type, items)) if kind is bool or not issubclass(kind, Integral)}:
        number, item = next((number, item) for number, row in enumerate(rows) for item in row if type(item) in wrong)
        raise TypeError(f"positions must be integers; row {number} has {item!r}")
    try:
        positions = np.array(items, np.int64)
    except OverflowError:
        positions = np.array(items, object)
    return np.array(list(map(len, rows)), np.int64), positions


def from_sparse(x: Any) -> Bits:
    """A sparse matrix of SciPy or PyTorch. Entries at one place add up, and stored zeros are zeros."""
    if isinstance(x, Tensor):
        entries, device = x.detach().to_sparse_coo().coalesce().cpu(), x.device
        if entries.dense_dim():
            raise ValueError("a sparse tensor must be sparse along every axis")
        places, values = tuple(entries.indices().numpy()), entries.values().double().numpy()
    else:
        entries, device = x.tocoo(copy=True), torch.device("cpu")
        entries.sum_duplicates()
        places, values = (entries.row, entries.col) if x.ndim == 2 else entries.coords, entries.data
    if not 1 <= x.shape[-1] <= MOST_POSITIONS:
        raise ValueError(f"sparse vectors have from 1 to 2**32 positions; got {x.shape[-1]}")
    rows = np.ravel_multi_index(places[:-1], x.shape[:-1]) if x.ndim > 1 else np.zeros(len(values), np.int64)
    if len(bad := np.flatnonzero((values != 0) & (values != 1))):
        raise not_binary(rows[bad[0]], values[bad[0]].item())
    return _of_pairs(rows[values == 1], places[-1][values == 1], tuple(map(int, x.shape))).to(device)


def not_binary(row: int, value: Any, is_byte: bool = False) -> ValueError:
    advice = ""
    if isinstance(value, (int, float)) and value > 1:
        advice = f". For lists of positions, use from_indices. {FOR_COUNTS}"
        advice += ". For bytes that hold eight positions each, use from_bytes" if is_byte else ""
    return ValueError(f"a binary vector holds only 0 and 1; row {row} has {value!r}{advice}")


def _of_pairs(rows: np.ndarray, positions: np.ndarray, shape: tuple[int, ...]) -> Bits:
    """It uses up `rows`, an int64 array."""
    keys = rows
    keys <<= 32
    keys |= positions
    keys.sort()
    if (repeated := keys[1:] == keys[:-1]).any():
        keys = np.delete(keys, np.flatnonzero(repeated))
    starts = torch.from_numpy(np.searchsorted(keys, np.arange(prod(shape[:-1]) + 1) << 32))
    keys &= MOST_POSITIONS - 1
    bits = SparseBits(Ragged(torch.from_numpy(keys), starts), starts.diff().int().view(shape[:-1]), shape[-1])
    return bits.dense() if bits.n_bits <= MOST_PACKED else bits
