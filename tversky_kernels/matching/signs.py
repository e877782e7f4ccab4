"""The exact construction, for a weight W [M, d] with M ≤ d.

The features are pairs ±G_k, and prototype j projects on G_k as ±α, by the sign S_jk. It has one of each pair and
lacks the other, so with θ = 1 a pair adds α·S_jk·(x·G_k) whichever of the two x has. G solves scale·α·S·G = W.
"""

import math

import torch
from torch import Tensor

from tversky_kernels.matching.start import Start

# α. A step in G moves the scores as α, and one in the prototypes as 1/α². At 0.5 an untrained head learned more
# slowly than a fresh one, and ResNet-50's diverged at a rate of 1e-4.
STRENGTH = 2.0
# Rows that depend on each other would need infinite prototypes. Each such row is moved by this share of W instead.
LEAST_SINGULAR_SHARE = 1e-3


def signed_start(weight: Tensor, pairs: int, scale: float) -> Start:
    """`weight` is float64, and `pairs` at least its number of rows."""
    left, singular, right = torch.linalg.svd(weight, full_matrices=False)
    singular = singular.clamp(min=LEAST_SINGULAR_SHARE * singular.norm())
    signs = _square_waves(len(weight), pairs).to(weight)
    gram = signs @ signs.T
    halves = signs.T @ torch.linalg.solve(gram, left * singular @ right) / (scale * STRENGTH)
    prototypes = gram @ (left / singular @ right) * (scale * STRENGTH**2)
    return Start(prototypes, torch.cat([halves, -halves]), theta=1.0, alpha=STRENGTH, scale=scale)


def _square_waves(rows: int, columns: int) -> Tensor:
    """The signs of the type-IV cosine transform: ±1 rows that are nearly orthogonal, at any size."""
    row, column = torch.arange(rows, dtype=torch.float64)[:, None], torch.arange(columns, dtype=torch.float64)
    return torch.cos(math.pi * (row + 0.5) * (column + 0.5) / columns).sign()
