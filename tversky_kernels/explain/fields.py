"""Objects as sets of features: salience, and the semantic fields that set algebra carves out."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tversky_kernels.functional import TopK, salience
from tversky_kernels.layers import TverskyLayer
from tversky_kernels.ops.inputs import check_k


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """Some of a layer's features. `&`, `|` and `-` combine sets: (A ∩ B) − C is `(a & b) - c`."""

    layer: TverskyLayer = field(repr=False)
    mask: Tensor  # bool [K]

    def __and__(self, other: "FeatureSet") -> "FeatureSet":
        return FeatureSet(self.layer, self.mask & self._mask_of(other))

    def __or__(self, other: "FeatureSet") -> "FeatureSet":
        return FeatureSet(self.layer, self.mask | self._mask_of(other))

    def __sub__(self, other: "FeatureSet") -> "FeatureSet":
        return FeatureSet(self.layer, self.mask & ~self._mask_of(other))

    def __len__(self) -> int:
        return int(self.mask.sum())

    def __repr__(self) -> str:
        return f"FeatureSet({len(self)} of {len(self.mask)} features)"

    @property
    def indices(self) -> Tensor:
        return self.mask.nonzero().flatten()

    def rank(self, objects: Tensor, k: int | None = None) -> TopK:
        """The k rows of objects [M, d] with the most strength in this set: best first, ties to the lower index."""
        if not len(self):
            raise ValueError("the set has no features, so it ranks nothing")
        projections = self.layer.projections(objects)
        if projections.dim() != 2:
            raise ValueError(f"objects must be [M, d]; got {list(objects.shape)}")
        if k is not None:
            check_k(k, len(objects))
        values, indices = salience(projections[:, self.mask], None).sort(descending=True, stable=True)
        return TopK(values[:k], indices[:k])

    def _mask_of(self, other: "FeatureSet") -> Tensor:
        if not isinstance(other, FeatureSet):
            raise TypeError(f"a FeatureSet combines with another, from `feature_set`; got {type(other).__name__}")
        if other.layer.features is not self.layer.features:
            raise ValueError("the two sets come from different feature banks")
        return other.mask


def feature_set(layer: TverskyLayer, x: Tensor) -> FeatureSet:
    """The features that one object x [d] has."""
    projections = layer.projections(x)
    if projections.dim() != 1:
        raise ValueError(f"x must be one object, [d]; got {list(x.shape)}")
    if projections.isnan().any():
        raise ValueError("x or the layer's features hold a NaN, so x has no set of features")
    return FeatureSet(layer, projections > 0)


def most_salient(layer: TverskyLayer, objects: Tensor, k: int | None = None) -> TopK:
    """The k rows of objects [M, d] with the most strength in all features together. By default, all rows."""
    return FeatureSet(layer, layer.features.new_ones(len(layer.features), dtype=torch.bool)).rank(objects, k)
