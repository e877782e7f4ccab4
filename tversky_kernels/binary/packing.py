"""From what users hold to `Bits`. Arrays go a few rows at a time, so that a memory-mapped file is never held twice."""

import operator
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.binary import Engine
from tversky_kernels.binary.running import run, untraced
from tversky_kernels.binary.sets import FOR_COUNTS, MOST_POSITIONS, from_indices, from_sparse, not_binary
from tversky_kernels.core.bits import WORD_BITS, Bits
from tversky_kernels.core.blocks import slices
from tversky_kernels.core.options import check_choice
from tversky_kernels.core.room import spilled

CHUNK_ELEMENTS = 1 << 20
BYTES = bytes, bytearray, memoryview
# A word of eight 0/1 bytes, times this, has them as the bits of its top byte.
_GATHER_BITS = 0x0102040810204080


@untraced
def pack(x: Any, ids: Any = None) -> Bits:
    """Pack 0/1 or bool values [..., positions], dense or sparse, or a sequence of RDKit vectors or of `bytes`."""
    bits = x if isinstance(x, Bits) else _packed(_as_sequence(x))
    return bits if ids is None else bits.with_ids(ids)


def _packed(x: Any) -> Bits:
    if hasattr(x, "tocoo") or (isinstance(x, Tensor) and x.layout != torch.strided):
        return from_sparse(x)
    rows = x if isinstance(x, (list, tuple)) else [x]
    sample = next((row for row in rows if _is_vector(row)), None)
    if isinstance(sample, BYTES):
        return from_bytes(x)
    if isinstance(sample, Bits):
        return Bits.joined(_all_like(sample, rows))
    if hasattr(sample, "GetNonzeroElements"):
        raise ValueError(f"RDKit's {type(sample).__name__} is no binary vector. {FOR_COUNTS}")
    if hasattr(sample, "GetOnBits"):
        bits = _from_rdkit(_all_like(sample, rows))
        return bits if rows is x else bits[0]
    if isinstance(sample, (set, frozenset)):
        raise TypeError("for sets of positions, use from_indices")
    return _from_values(_as_array(x))


def _from_rdkit(vectors: Sequence[Any]) -> Bits:
    from rdkit import DataStructs

    _check_lengths([vector.GetNumBits() for vector in vectors])
    n_bits = vectors[0].GetNumBits()
    if isinstance(vectors[0], DataStructs.ExplicitBitVect):
        return from_bytes(list(map(DataStructs.BitVectToBinaryText, vectors)), n_bits)
    # RDKit gives the positions from 2³¹ on as negative numbers.
    return from_indices([[p % MOST_POSITIONS for p in vector.GetOnBits()] for vector in vectors], n_bits)


def _from_values(x: Any) -> Bits:
    n_bits = x.shape[-1]

    def write(out: Tensor, chunk: Any, first_row: int) -> None:
        if chunk.dtype == object:  # pandas' NA cannot be compared, but its name can
            chunk = np.frompyfunc(lambda one: one if np.isscalar(one) or one is None else str(one), 1, 1)(chunk)
        ones = chunk == 1
        valid = ones | (chunk == 0)
        if not valid.all():
            row = valid.all(1).tolist().index(False)
            raise not_binary(first_row + row, chunk[row][~valid[row]][:1].tolist()[0], _holds_bytes(chunk))
        padded = out.new_zeros((len(out), 8 * out.shape[1]))
        padded[:, :n_bits] = torch.as_tensor(ones, device=out.device)
        out.copy_(padded.view(torch.int64) * _GATHER_BITS >> 56)

    return _fill(x, n_bits, write)


@untraced
def from_bytes(
    packed: Any, n_bits: int | None = None, bitorder: Literal["little", "big"] | None = None, ids: Any = None
) -> Bits:
    """Copy `bytes`, a sequence of them, or uint8 values [..., bytes], that hold eight positions each.

    With "little", a byte's lowest bit is its first position. `bytes` are little unless told; an array must say.
    """
    packed = _as_sequence(packed)
    rows = packed if isinstance(packed, (list, tuple)) else [packed]
    if isinstance(sample := next((row for row in rows if _is_vector(row)), None), BYTES):
        _check_lengths(list(map(len, _all_like(sample, rows))), "bytes")
        joined = np.frombuffer(b"".join(rows), np.uint8)
        packed, bitorder = joined.reshape(len(rows), len(sample)) if rows is packed else joined, bitorder or "little"
    packed = _as_array(_with_small_integers_as_bytes(packed))
    if not _holds_bytes(packed):
        raise TypeError(f"packed must be uint8; got {packed.dtype}")
    if bitorder is None:
        raise ValueError(
            'an array must name its bit order: bitorder="big" for what numpy.packbits gives by default, '
            'or bitorder="little" for the bytes of RDKit and FPS'
        )
    check_choice("bitorder", bitorder, ("little", "big"))
    length = 8 * packed.shape[-1] if n_bits is None else operator.index(n_bits)
    if not 1 <= length <= 8 * packed.shape[-1]:
        raise ValueError(f"n_bits must be from 1 to {8 * packed.shape[-1]}, the bits in a row; got {n_bits}")
    used = -(-length // 8)

    def write(out: Tensor, chunk: Any, first_row: int) -> None:
        part = chunk if isinstance(chunk, Tensor) else torch.from_numpy(np.array(chunk))
        if bitorder == "big":
            for shift, mask in (4, 0x0F), (2, 0x33), (1, 0x55):
                part = (part & mask) << shift | part >> shift & mask
        if length < 8 * part.shape[1]:
            past = (part[:, length // 8] >> length % 8).bool() | part[:, used:].bool().any(1)
            if past.any():
                raise ValueError(
                    f"row {first_row + past.tolist().index(True)} has a one at or past position {length}: "
                    "check n_bits and bitorder"
                )
        out[:, :used], out[:, used:] = part[:, :used], 0

    return _fill(packed, length, write).with_ids(ids)


def _is_vector(row: Any) -> bool:
    """Not None or NaN, which stand for a molecule that failed to parse."""
    return hasattr(row, "__len__") or hasattr(row, "GetNonzeroElements")


def _holds_bytes(x: Any) -> bool:
    return x.dtype == (torch.uint8 if isinstance(x, Tensor) else np.uint8)


def _as_sequence(x: Any) -> Any:
    """Columns of pandas, arrays of objects and generators as lists."""
    x = x.to_numpy() if hasattr(x, "to_numpy") else x
    return list(x) if isinstance(x, Iterator) or (isinstance(x, np.ndarray) and (x.dtype, x.ndim) == (object, 1)) else x


def _all_like(sample: Any, rows: Sequence[Any]) -> Sequence[Any]:
    kind = BYTES if isinstance(sample, BYTES) else Bits if isinstance(sample, Bits) else type(sample)
    for number, row in enumerate(rows):
        if not isinstance(row, kind):
            raise ValueError(f"row {number} is {row!r:.60}, but other rows are {type(sample).__name__}")
    return rows


def _check_lengths(lengths: list[int], unit: str = "positions", advice: str = "") -> None:
    if len(set(lengths)) > 1:
        row = next(row for row, length in enumerate(lengths) if length != lengths[0])
        raise ValueError(
            f"all vectors must have the same length: row 0 has {lengths[0]} {unit}, and row {row} has {lengths[row]}"
            + advice
        )


def _with_small_integers_as_bytes(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return [_with_small_integers_as_bytes(item) for item in x]
    return np.uint8(x) if isinstance(x, int) and 0 <= x < 256 else x


def _as_array(x: Any) -> Any:
    if not isinstance(x, Tensor):
        try:
            x = np.asarray(x)
        except ValueError as error:
            for number, row in enumerate(x):
                if not hasattr(row, "__len__"):
                    raise ValueError(f"row {number} is {row!r:.60}, but other rows are vectors") from None
            _check_lengths(list(map(len, x)), advice=". For lists of positions, use from_indices")
            raise ValueError("all vectors must have the same length") from error
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"binary vectors must be [..., positions] with at least one position; got {list(x.shape)}")
    return x


def _fill(x: Any, n_bits: int, write: Callable[[Tensor, Any, int], None]) -> Bits:
    """`write(out, chunk, first_row)` turns rows of x into rows of bytes."""
    leading, device = tuple(x.shape[:-1]), x.device if isinstance(x, Tensor) else torch.device("cpu")
    rows = x.reshape(prod(leading), x.shape[-1])
    shape = len(rows), -(-n_bits // WORD_BITS)

    def job(engine: Engine) -> Bits:
        if (words := spilled(shape, torch.int64, device)) is None:
            words = engine.backend.empty(shape, torch.int64, device)
        counts = words.new_empty(len(rows), dtype=torch.int32)
        for chunk in slices(len(rows), CHUNK_ELEMENTS // x.shape[-1]) if len(rows) else ():
            write(words[chunk].view(torch.uint8), rows[chunk], chunk.start)
            engine.count(counts[chunk], words[chunk])
        return Bits(words.view(*leading, words.shape[1]), counts.view(leading), n_bits)

    return run(device, job, packing=True)
