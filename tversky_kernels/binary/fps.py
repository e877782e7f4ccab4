"""FPS, the text format of fingerprints: `#key=value` lines, then for each vector its bytes in hex, a tab and its id."""

import gzip
import os
import re
import zlib
from binascii import a2b_hex
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import torch

from tversky_kernels.binary.packing import from_bytes, pack
from tversky_kernels.core.bits import Bits
from tversky_kernels.core.blocks import slices
from tversky_kernels.core.ids import Ids

CHUNK_CHARACTERS = 1 << 22


def _open(path: str | os.PathLike[str], mode: str, **options: Any) -> IO[str]:
    opener: Any = gzip.open if os.fspath(path).lower().endswith(".gz") else open
    return opener(path, mode, **options)


def read_fps(path: str | os.PathLike[str]) -> Bits:
    """The file's vectors, with their ids as strings. It is UTF-8, and gzipped if its name ends in .gz."""
    try:
        # Bytes that are not UTF-8 are kept for now, so that the error can name their line.
        with _open(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            return _read(file)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read(file: IO[str]) -> Bits:
    n_bits, number, line = None, 0, ""
    for number, line in enumerate(chain(file, [""]), 1):
        key, _, value = (part.strip() for part in line.partition("="))
        if key == "#num_bits":
            if not value.isdecimal() or int(value) == 0:
                raise ValueError(f"line {number}: num_bits must be a whole number above 0; got {value!r}")
            n_bits = int(value)
        elif key.startswith("#FP") and key[3:4].isupper() and key.split()[0] != "#FPS1":
            raise ValueError(f"line {number}: the format is {key[1:]!r}, not FPS1")
        elif line.strip() and not line.startswith("#"):
            break
    if not line and n_bits is None:
        raise ValueError("it has no record and no #num_bits line")
    n_bits = n_bits or 8 * max(1, len(line.partition("\t")[0]) // 2)
    lines, parts = chain([line], file), []
    while chunk := list(islice(lines, 1 + 4 * CHUNK_CHARACTERS // max(n_bits, 1024))):
        try:
            parts.append(_records(chunk, n_bits))
        except (ValueError, IndexError):
            faults = ((n, _fault(line, n_bits)) for n, line in enumerate(chunk, number) if line.strip())
            raise ValueError(next(f"line {n}: {fault}" for n, fault in faults if fault)) from None
        number += len(chunk)
    return Bits.joined(parts)


def _records(lines: list[str], n_bits: int) -> Bits:
    """Slices, because `split` would take as long as all the rest."""
    lines, width = [line for line in lines if line and not line.isspace()], 2 * -(-n_bits // 8)
    if {line[width] for line in lines} - {"\t"}:
        raise ValueError
    packed = np.frombuffer(b"".join([a2b_hex(line[:width]) for line in lines]), np.uint8).reshape(-1, width // 2)
    names = [line[width + 1 :].partition("\t")[0].rstrip("\n").encode() for line in lines]
    return from_bytes(packed, n_bits, "little", Ids.of_bytes(names))


def _fault(line: str, n_bits: int) -> str | None:
    """What is wrong with one record."""
    digits, *others = line.rstrip("\n").split("\t")
    if line.startswith("#"):
        return "a # line must come before the first record"
    if re.search("[\udc80-\udcff]", digits + "".join(others[:1])):
        return "it is not UTF-8 text. If the file is gzipped, its name must end in .gz"
    if not others:
        return "a record is hex digits, a tab and an id, but this one has no tab"
    if wrong := re.search("[^0-9a-fA-F]", digits):
        return f"{wrong[0]!r} is no hex digit"
    if len(digits) != 2 * -(-n_bits // 8):
        return f"it has {len(digits)} hex digits, but {n_bits} positions take {2 * -(-n_bits // 8)}"
    if int.from_bytes(a2b_hex(digits), "little") >> n_bits:
        return f"it has a one at or past position {n_bits}, which is num_bits"
    return None


def write_fps(bits: Any, path: str | os.PathLike[str]) -> None:
    """Gzipped if the name ends in .gz. Vectors without ids get their row numbers."""
    rows = pack(bits).as_rows()
    size, ids = -(-rows.n_bits // 8), range(len(rows)) if rows.ids is None else rows.ids.tolist()
    if size > CHUNK_CHARACTERS:
        raise ValueError(f"FPS spells out every position, and {rows.n_bits} are too many: use tk.save")
    for row, name in enumerate(ids):
        if isinstance(name, str) and ("\t" in name or "\n" in name or "\r" in name):
            raise ValueError(f"FPS cannot hold an id with a tab or a line break; row {row} has {name!r}")
    rows = rows.with_ids(None)
    with _open(path, "wt", encoding="utf-8", newline="\n") as file:
        file.write(f"#FPS1\n#num_bits={rows.n_bits}\n")
        for chunk in slices(len(rows), CHUNK_CHARACTERS // size):
            packed = rows[chunk].dense().words.cpu().view(torch.uint8).numpy()[:, :size]
            file.writelines(f"{row.tobytes().hex()}\t{name}\n" for row, name in zip(packed, ids[chunk], strict=True))
