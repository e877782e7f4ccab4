"""Reading a Tversky layer: why a score is what it is, and what its features stand for."""

from tversky_kernels.explain.bars import plot_shares
from tversky_kernels.explain.examples import top_examples
from tversky_kernels.explain.fields import FeatureSet, feature_set, most_salient
from tversky_kernels.explain.plots import plot_prototypes, plot_regions
from tversky_kernels.explain.prototypes import PrototypeClassifier
from tversky_kernels.explain.shares import Shares, pair, prediction

__all__ = [
    "FeatureSet",
    "PrototypeClassifier",
    "Shares",
    "feature_set",
    "most_salient",
    "pair",
    "plot_prototypes",
    "plot_regions",
    "plot_shares",
    "prediction",
    "top_examples",
]
