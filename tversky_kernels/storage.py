"""Saving, opening and joining layers, `Prepared` and `Bits`. A file is safetensors, with one JSON entry of metadata."""

import json
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from tversky_kernels.binary.running import indexed
from tversky_kernels.core.bits import Bits, SparseBits
from tversky_kernels.core.room import aligning, mapped
from tversky_kernels.core.stored import Stored
from tversky_kernels.layers import TverskyProjection, TverskySimilarity
from tversky_kernels.prepared import Prepared

FORMAT_VERSION = 1
ENTRY = "tversky_kernels"
KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (TverskyProjection, TverskySimilarity, Prepared, Bits, SparseBits)
}
Rows = TypeVar("Rows", Prepared, Bits)


def save(thing: TverskyProjection | TverskySimilarity | Prepared | Bits, path: str | os.PathLike[str]) -> None:
    """Write a new file and then rename it, so that the old one stays whole for whoever has it mapped."""
    from safetensors.torch import save_file

    if type(thing) not in KINDS.values():
        raise TypeError(f"tk.save takes one of {', '.join(KINDS)}; got {type(thing).__name__}")
    tensors, facts = (indexed(thing) if isinstance(thing, Bits) else thing).to_stored()
    entry = {"version": FORMAT_VERSION, "kind": type(thing).__name__, "tensors": sorted(tensors), "facts": facts}
    path = Path(path).resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # safetensors would let only the owner read it
        metadata = aligning(tensors, {ENTRY: json.dumps(entry)})
        save_file({name: x.detach().contiguous() for name, x in tensors.items()}, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file)
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote, on the CPU. Its tensors are mapped from the file, and writing to them never changes it."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:  # it checks the layout, but cannot map a file larger than memory
            tensors, metadata = mapped(path) if ENTRY in (file.metadata() or {}) else ({}, {})
        entry = json.loads(metadata.get(ENTRY, "{}"))
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short, or was not written by tk.save: {error}") from None
    if "version" not in entry:
        raise ValueError(f"{path} was not written by tk.save")
    if entry["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {entry['version']}, from a newer release; this one reads {FORMAT_VERSION}"
        )
    try:
        return KINDS[entry["kind"]].from_stored(
            Stored({name: tensors[name] for name in entry["tensors"]}, entry["facts"])
        )
    except KeyError as error:
        raise ValueError(f"{path} is incomplete: it lacks {error}") from None


def concat(parts: Iterable[Rows]) -> Rows:
    """Several `Prepared`, or several `Bits`, as one."""
    every = list(parts)
    kinds = {Bits if isinstance(part, Bits) else type(part) for part in every}
    if kinds not in ({Prepared}, {Bits}):
        raise TypeError(
            f"parts must be all Prepared or all Bits, and at least one; got {sorted(k.__name__ for k in kinds)}"
        )
    return type(every[0]).joined(every)
