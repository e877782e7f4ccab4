"""Prototypes projected once for a block of calls. A snapshot belongs to its block's thread, and never to the layer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tversky_kernels import functional
from tversky_kernels.core.torch_private import has_hooks, has_tangents, version_of
from tversky_kernels.prepared import Prepared


class _Snapshot:
    def __init__(self, layer: Any) -> None:
        self.layer, self.weight, self.features = layer, layer.weight, layer.features
        self.targets = functional.prepare(self.weight, self.features, normalize=layer.normalize)
        self.state = self._state()

    def _state(self) -> list[tuple[int, int]]:
        return [(x.data_ptr(), version_of(x)) for x in (self.weight, self.features)]

    def stands_for(self, weight: Tensor, features: Tensor) -> bool:
        """An adapter or a parametrisation hands the layer other tensors, and a hook may change them unseen."""
        if weight is not self.weight or features is not self.features:
            return False
        if torch.is_grad_enabled() and (weight.requires_grad or features.requires_grad):
            return False
        if has_hooks(self.layer):
            return False
        return torch.compiler.is_compiling() or (self._state() == self.state and not has_tangents(weight, features))


class _Open(threading.local):
    def __init__(self) -> None:
        self.snapshots: list[_Snapshot] = []


_open = _Open()


@contextmanager
def snapshot_of(layer: Any) -> Iterator[None]:
    snapshots, snapshot = _open.snapshots, _Snapshot(layer)
    snapshots.append(snapshot)
    try:
        yield
    finally:
        snapshots.remove(snapshot)  # blocks may end in any order


def prototypes_of(layer: Any) -> Tensor | Prepared:
    weight = layer.weight
    for snapshot in _open.snapshots:
        if snapshot.layer is layer and snapshot.stands_for(weight, layer.features):
            return snapshot.targets
    return weight
