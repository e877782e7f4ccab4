"""Tversky similarity for PyTorch: what two objects share, weighed against what each has alone."""

from tversky_kernels.backends import backend_for, use_backend
from tversky_kernels.functional import (
    Measures,
    Prepared,
    TopK,
    cross_entropy,
    measures,
    paired_similarity,
    prepare,
    salience,
    similarity,
    topk,
)
from tversky_kernels.layers import TverskyProjection, TverskySimilarity

__version__ = "0.1.0"
__all__ = [
    "Measures",
    "Prepared",
    "TopK",
    "TverskyProjection",
    "TverskySimilarity",
    "backend_for",
    "cross_entropy",
    "measures",
    "paired_similarity",
    "prepare",
    "salience",
    "similarity",
    "topk",
    "use_backend",
]
