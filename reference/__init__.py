"""Tversky similarity written as its equations: slow, memory-hungry, and independent of the library it judges."""

from reference import binary
from reference.continuous import (
    DIFFERENCES,
    INTERSECTIONS,
    MODELS,
    cross_entropy,
    measures,
    paired_similarity,
    salience,
    similarity,
    topk,
)

__all__ = [
    "DIFFERENCES",
    "INTERSECTIONS",
    "MODELS",
    "binary",
    "cross_entropy",
    "measures",
    "paired_similarity",
    "salience",
    "similarity",
    "topk",
]
