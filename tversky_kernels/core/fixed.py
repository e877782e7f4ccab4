"""What a backend has derived from prepared targets. It lasts as long as they do, and is dropped if they change."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tversky_kernels.core.torch_private import is_ordinary, version_of

LARGE = 1 << 23  # elements; fewer are read from a cache


@dataclass
class Searched:
    state: tuple[object, ...]
    times: int = 0
    derived: Any = None


_searched = WeakIdKeyDictionary()


def _state(projections: Tensor) -> tuple[object, ...]:
    return projections.data_ptr(), projections.shape, version_of(projections)


def note_search(projections: Tensor) -> None:
    # A change to an inference tensor leaves no trace.
    if projections.numel() >= LARGE and is_ordinary(projections) and not projections.is_inference():
        searched = _searched[projections] = searches_of(projections) or Searched(_state(projections))
        searched.times += 1


def searches_of(projections: Tensor) -> Searched | None:
    searched = _searched.get(projections) if projections.numel() >= LARGE else None
    return searched if searched and searched.state == _state(projections) else None
