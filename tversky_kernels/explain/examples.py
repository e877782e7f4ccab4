"""What a feature stands for: the objects that have most of it."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tversky_kernels.functional import TopK
from tversky_kernels.layers import TverskyLayer


@torch.no_grad()
def top_examples(layer: TverskyLayer, batches: Iterable[Any], k: int = 9) -> TopK:
    """Each feature's k largest projections and their rows, both [K, k]: best first, and ties to the lower row.

    A batch is [..., d], or a tuple or list that starts with one, as a `DataLoader` gives. Rows count on from batch to
    batch, and one batch is held at a time. With fewer than k rows, the places left over hold −inf and −1.
    """
    if not isinstance(k, Integral) or k < 1:
        raise ValueError(f"k must be an integer, at least 1; got {k!r}")
    shape, dtype = (len(layer.features), k), torch.promote_types(layer.features.dtype, torch.float32)
    values = layer.features.new_full(shape, -torch.inf, dtype=dtype)
    best, seen = TopK(values, torch.full_like(values, -1, dtype=torch.int64)), 0
    for batch in [batches] if hasattr(batches, "shape") else batches:
        projections = _projections(layer, batch)
        best, seen = _merged(best, projections, first_row=seen), seen + len(projections)
        del batch, projections  # or they would live on while the next batch is made
    if not seen:
        raise ValueError("batches held no rows. A generator can be read only once")
    return best


def _projections(layer: TverskyLayer, batch: Any) -> Tensor:
    x = batch[0] if isinstance(batch, (tuple, list)) and batch else batch
    if not hasattr(x, "shape"):
        raise TypeError(f"a batch must be a tensor or array of the layer's inputs; got {type(x).__name__}")
    x = torch.as_tensor(x)
    if x.shape[-1:] != (layer.in_features,) or not x.is_floating_point():
        raise ValueError(
            f"a batch must hold the layer's own inputs, floats [..., {layer.in_features}]; got {x.dtype} "
            f"{list(x.shape)}. Pass it through the encoder first"
        )
    return layer.projections(x.to(layer.features).reshape(-1, layer.in_features))


def _merged(best: TopK, projections: Tensor, first_row: int) -> TopK:
    broken = projections.isnan().any(1).nonzero()
    if len(broken):
        raise ValueError(f"row {first_row + int(broken[0])} or the layer's features hold a NaN")
    # Once the lists are full, few rows enter any of them, so there is little left to sort.
    rows = (projections > best.values[:, -1]).any(1).nonzero().flatten()
    values, places = torch.cat([best.values, projections[rows].T], 1).sort(descending=True, stable=True)
    indices = torch.cat([best.indices, (first_row + rows).expand(len(values), -1)], 1)
    k = best.values.shape[1]
    return TopK(values[:, :k].clone(), indices.gather(1, places[:, :k]))
